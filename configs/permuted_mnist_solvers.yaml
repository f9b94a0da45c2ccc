description: A shortened Permuted MNIST, with the tracker beside a converged solve at every step.
cost: about 40 core-minutes; downloads MNIST
notes: |
  **Shortened:** two tasks of two epochs, where `permuted_mnist` has ten of five.

benchmark: {type: PermutedMNIST, n_experiences: 2, train_transform: null, eval_transform: null}
model: {type: MLP, width: 100}
optimizer: {type: SGD, lr: 0.01}
training: {train_epochs: 2, train_mb_size: 128}
threads: 1
seeds: [0]
baseline: sgd
share_first_experience: true

methods:
  sgd:
    strategy: Naive
  bulk:
    plugins: [{type: SubspaceProjectionPlugin, subspace: bulk, k: 10}]
    grid: &solvers {plugins.0.solver: [track, lanczos]}
  dominant:
    plugins: [{type: SubspaceProjectionPlugin, subspace: dominant, k: 10}]
    grid: *solvers
