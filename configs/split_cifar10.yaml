description: The subspace study's Split CIFAR-10 protocol, with plain, bulk and dominant SGD beside joint training.
cost: about 50 core-minutes a seed; downloads CIFAR-10
notes: |
  The full protocol of Asadli et al., "Does Catastrophic Forgetting Happen in Tiny Subspaces?". They publish, as
  accuracy / forgetting from one run each: joint 79.47 / 0, SGD 76.20 / 0.60, bulk 76.23 / 0.48, dominant
  71.59 / 1.24.
  The spectrum is logged on 500 samples; the projections rest on 2,000.

benchmark: {type: SplitCIFAR10, n_experiences: 5, return_task_id: true, class_ids_from_zero_in_each_exp: true}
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
      - &spectrum {type: HessianSpectrumPlugin, k: 2, every: 98, samples: 500, tolerance: 0.1}
  bulk:
    strategy: Naive
    plugins:
      - {type: SubspaceProjectionPlugin, subspace: bulk, k: 2}
      - *spectrum
  dominant:
    strategy: Naive
    plugins:
      - {type: SubspaceProjectionPlugin, subspace: dominant, k: 2}
      - *spectrum
