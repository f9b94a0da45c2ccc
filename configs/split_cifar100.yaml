description: The subspace study's Split CIFAR-100 protocol, with plain, bulk and dominant SGD beside joint training.
cost: up to two core-hours a seed; downloads CIFAR-100
notes: |
  The full protocol of Asadli et al., "Does Catastrophic Forgetting Happen in Tiny Subspaces?". They publish, as
  accuracy / forgetting from one run each: joint 46.60 / 0, SGD 23.94 / 1.29, bulk 24.15 / 1.53, dominant
  21.77 / 0.32.
  The spectrum is logged on 500 samples; the projections rest on 2,000.

benchmark: {type: SplitCIFAR100, n_experiences: 10, return_task_id: true, class_ids_from_zero_in_each_exp: true}
model: {type: MultiHeadCNN, width: 32}
optimizer: {type: SGD, lr: 0.001}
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
      - &spectrum {type: HessianSpectrumPlugin, k: 9, every: 98, samples: 500, tolerance: 0.1}
  bulk:
    strategy: Naive
    plugins:
      - {type: SubspaceProjectionPlugin, subspace: bulk, k: 9}
      - *spectrum
  dominant:
    strategy: Naive
    plugins:
      - {type: SubspaceProjectionPlugin, subspace: dominant, k: 9}
      - *spectrum
