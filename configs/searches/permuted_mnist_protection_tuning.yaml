description: The search behind permuted_mnist_protection, with six trials a method on four tasks and a tenth of the training data.
cost: about 30 core-minutes; downloads MNIST
notes: |
  Each method had four trials, and then two more near the best of those. The path and its two baselines had six at once.

benchmark: {type: PermutedMNIST, n_experiences: 4, train_transform: null, eval_transform: null}
model: {type: MLP, width: 100}
optimizer: {type: SGD, lr: 0.1}
training: {train_epochs: 5, train_mb_size: 128}
threads: 1
seeds: [10]
validation: 0.1

methods:
  protection:
    plugins: [SubspaceProtectionPlugin]
    grid: {optimizer.lr: [0.1, 0.3, 0.5], plugins.0.strength: [5, 20]}
  gpm:
    plugins: [GPMPlugin]
    grid:
      - {optimizer.lr: [0.03, 0.1], plugins.0.threshold: [[0.95, 0.99], [0.9, 0.99]]}
      - {optimizer.lr: [0.3], plugins.0.threshold: [[0.95, 0.99], [0.97, 0.99]]}
  joint:
    strategy: JointTraining
    grid: {optimizer.lr: [0.01, 0.03, 0.1, 0.2, 0.3, 0.5]}
  naive:
    grid: &rates {optimizer.lr: [0.01, 0.03, 0.06, 0.1, 0.15, 0.3]}
  ewc:
    strategy: {type: EWC, ewc_lambda: 10}
    grid:
      - {optimizer.lr: [0.03, 0.1], strategy.ewc_lambda: [10, 100]}
      - {optimizer.lr: [0.1, 0.2], strategy.ewc_lambda: [300]}
  si:
    strategy: {type: SynapticIntelligence, si_lambda: 1, eps: 0.1}
    grid:
      - {optimizer.lr: [0.1], strategy.si_lambda: [3, 10, 30, 100]}
      - {optimizer.lr: [0.2], strategy.si_lambda: [5, 10]}
  lwf:
    strategy: {type: LwF, alpha: 1, temperature: 2}
    grid:
      - {optimizer.lr: [0.01, 0.1], strategy.alpha: [0.3, 1]}
      - {optimizer.lr: [0.05], strategy.alpha: [1, 3]}
  agem:
    strategy: {type: AGEM, patterns_per_exp: 200, sample_size: 128}
    grid: *rates
  replay:
    strategy: {type: Replay, mem_size: 2000}
    grid: *rates
  path:
    plugins: [CurvaturePathPlugin]
    grid: {optimizer.lr: [0.1, 0.15, 0.2], plugins.0.weight: [1, 1.5]}
  line:
    plugins: [{type: CurvaturePathPlugin, curvature: identity}]
    grid: {optimizer.lr: [0.1, 0.3], plugins.0.position: [0.3, 0.5, 0.7]}
  fisher_diagonal:
    plugins: [{type: CurvaturePathPlugin, curvature: fisher_diagonal}]
    grid: {optimizer.lr: [0.1, 0.3], plugins.0.damping: [0.001, 0.03, 0.3]}
