description: More trials for permuted_mnist_protection, on all ten tasks and a tenth of the training data.
cost: about 20 core-minutes; downloads MNIST
notes: |
  They give GPM its best shot, and EWC a setting that stays finite: its penalties add up, and its best two on four tasks diverge.
  So does its trial at rate 0.05 here, which is therefore missing from the table.

benchmark: {type: PermutedMNIST, n_experiences: 10, train_transform: null, eval_transform: null}
model: {type: MLP, width: 100}
optimizer: {type: SGD, lr: 0.3}
training: {train_epochs: 5, train_mb_size: 128}
threads: 1
seeds: [10]
validation: 0.1

methods:
  gpm:
    plugins: [{type: GPMPlugin, samples: 2000}]
    grid:
      - {optimizer.lr: [0.3], plugins.0.threshold: [[0.9, 0.99], [0.95, 0.99], [0.97, 0.99], [0.95, 0.998]]}
      - {optimizer.lr: [0.2, 0.3], plugins.0.threshold: [[0.8, 0.998], [0.9, 0.998]]}
  ewc:
    strategy: {type: EWC, ewc_lambda: 10}
    grid:
      - {optimizer.lr: [0.1], strategy.ewc_lambda: [20, 50]}
      - {optimizer.lr: [0.05], strategy.ewc_lambda: [100]}
      - {optimizer.lr: [0.2], strategy.ewc_lambda: [30, 100]}
      - {optimizer.lr: [0.1], strategy.ewc_lambda: [100], strategy.mode: [online], strategy.decay_factor: [0.8]}
  path:
    plugins: [CurvaturePathPlugin]
    grid: {optimizer.lr: [0.1, 0.15, 0.2]}
