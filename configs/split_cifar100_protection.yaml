description: The consolidation, the protection and the path on Split CIFAR-100 with task heads, beside GPM, EWC and plain SGD.
cost: about 20 core-minutes a seed; downloads CIFAR-100
notes: |
  The stream, network and epochs are those of `split_cifar100`, with momentum added. The consolidation has no settings, and the
  rate of plain SGD. Each other method has its best settings from
  `split_cifar100_protection_tuning`.

benchmark: {type: SplitCIFAR100, n_experiences: 10, return_task_id: true, class_ids_from_zero_in_each_exp: true}
model: {type: MultiHeadCNN, width: 32}
optimizer: {type: SGD, lr: 0.02, momentum: 0.9}
training: {train_epochs: 5, train_mb_size: 128}
threads: 1
seeds: [0, 1, 2]
baseline: gpm

methods:
  consolidation:
    plugins: [ConsolidationPlugin]
  protection:
    plugins: [{type: SubspaceProtectionPlugin, strength: 15}]
  both:
    plugins: [{type: CurvaturePathPlugin, damping: 0.1, weight: 3}, {type: SubspaceProtectionPlugin, strength: 1}]
  path:
    plugins: [{type: CurvaturePathPlugin, weight: 3}]
  gpm:
    plugins: [{type: GPMPlugin, threshold: 0.93}]
  naive:
    strategy: Naive
  ewc:
    optimizer: {lr: 0.01}
    strategy: {type: EWC, ewc_lambda: 10}
