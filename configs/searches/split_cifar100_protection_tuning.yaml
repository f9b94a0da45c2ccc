description: The search behind split_cifar100_protection, with six trials a method on its first three tasks and a tenth of the training data.
cost: about 12 core-minutes; downloads CIFAR-100
notes: |
  Each method had four trials, and then two more near the best of those; the path had only two, and `both` four. One of EWC's diverges: rate 0.03 with λ = 100.

benchmark:
  type: SplitCIFAR100
  n_experiences: 3
  return_task_id: true
  class_ids_from_zero_in_each_exp: true
  fixed_class_order: [44, 19, 93, 90, 71, 69, 37, 95, 53, 91, 81, 42, 80, 85, 74, 56, 76, 63, 82, 40, 26, 92, 57, 10, 16, 66, 89, 41, 97, 8]
model: {type: MultiHeadCNN, width: 32}
optimizer: {type: SGD, lr: 0.01, momentum: 0.9}
training: {train_epochs: 5, train_mb_size: 128}
threads: 1
seeds: [10]
validation: 0.1

methods:
  naive:
    grid: {optimizer.lr: [0.003, 0.006, 0.01, 0.02, 0.03, 0.1]}
  protection:
    plugins: [SubspaceProtectionPlugin]
    grid:
      - {optimizer.lr: [0.01, 0.03], plugins.0.strength: [5, 50]}
      - {optimizer.lr: [0.02, 0.03], plugins.0.strength: [15]}
  gpm:
    plugins: [GPMPlugin]
    grid:
      - {optimizer.lr: [0.01, 0.03], plugins.0.threshold: [0.97, 0.995]}
      - {optimizer.lr: [0.02, 0.03], plugins.0.threshold: [0.93]}
  ewc:
    strategy: {type: EWC, ewc_lambda: 10}
    grid:
      - {optimizer.lr: [0.01, 0.03], strategy.ewc_lambda: [10, 100]}
      - {optimizer.lr: [0.01, 0.02], strategy.ewc_lambda: [2]}
  path:
    plugins: [CurvaturePathPlugin]
    grid: {optimizer.lr: [0.02], plugins.0.weight: [1, 3]}
  both:
    plugins: [{type: CurvaturePathPlugin, damping: 0.1, weight: 3}, SubspaceProtectionPlugin]
    grid: {optimizer.lr: [0.02, 0.03], plugins.1.strength: [1, 3]}
