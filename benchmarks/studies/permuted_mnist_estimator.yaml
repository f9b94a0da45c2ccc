description: Permuted MNIST with the study's own estimator of the basis in place of the tracker.
cost: about a core-hour; downloads MNIST
notes: |
  The full protocol of `permuted_mnist`, with the solver in `benchmarks/studies/study_estimator.py`: ARPACK at every step,
  with another 32 of the task's 2,000 Hessian samples for each product.

benchmark: {type: PermutedMNIST, n_experiences: 10, train_transform: null, eval_transform: null}
model: {type: MLP, width: 100}
optimizer: {type: SGD, lr: 0.01}
training: {train_epochs: 5, train_mb_size: 128}
threads: 1
seeds: [0]
baseline: sgd

methods:
  sgd:
    strategy: Naive
  bulk:
    plugins:
      - {type: SubspaceProjectionPlugin, subspace: bulk, k: 10, solver: {type: study_estimator.StudyEstimator}}
      - &spectrum {type: HessianSpectrumPlugin, k: 10, every: 470, tolerance: 0.05}
  dominant:
    plugins:
      - {type: SubspaceProjectionPlugin, subspace: dominant, k: 10, solver: {type: study_estimator.StudyEstimator}}
      - *spectrum
