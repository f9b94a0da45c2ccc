description: The subspace study's Permuted MNIST protocol, with plain, bulk and dominant SGD beside joint training.
cost: about 20 core-minutes a seed; downloads MNIST
notes: |
  The full protocol of Asadli et al., "Does Catastrophic Forgetting Happen in Tiny Subspaces?". They publish, as
  accuracy / forgetting from one run each: joint 96.60 / 0, SGD 64.08 / 31.31, bulk 62.09 / 33.50, dominant
  45.72 / 8.01. Their projections use a noisier basis than the tracker's; see docs/results.md.

# The study feeds pixels in [0, 1], without Avalanche's normalisation.
benchmark: {type: PermutedMNIST, n_experiences: 10, train_transform: null, eval_transform: null}
model: {type: MLP, width: 100}
optimizer: {type: SGD, lr: 0.01}
training: {train_epochs: 5, train_mb_size: 128}
threads: 1
seeds: [0, 1, 2]
baseline: sgd

methods:
  joint:
    strategy: JointTraining
  sgd:
    strategy: Naive
    plugins:
      - &spectrum {type: HessianSpectrumPlugin, k: 10, every: 235, tolerance: 0.05}
  bulk:
    strategy: Naive
    plugins:
      - {type: SubspaceProjectionPlugin, subspace: bulk, k: 10}
      - *spectrum
  dominant:
    strategy: Naive
    plugins:
      - {type: SubspaceProjectionPlugin, subspace: dominant, k: 10}
      - *spectrum
