description: The consolidation, the protection and the path on ten permutations of MNIST, beside GPM, joint training and Avalanche's baselines.
cost: about 25 core-minutes a seed; downloads MNIST
notes: |
  The consolidation has no settings, and only its learning rate is searched. Each other method has its best settings from `permuted_mnist_protection_tuning`, on four tasks. GPM, EWC and the path had eight,
  six and three more trials on all ten, in `ten_task_search`. The settings of `both` are the better of two informal trials on
  held-out training data. AGEM and Replay store 2,000 samples; the others store none.

benchmark: {type: PermutedMNIST, n_experiences: 10, train_transform: null, eval_transform: null}
model: {type: MLP, width: 100}
optimizer: {type: SGD, lr: 0.1}
training: {train_epochs: 5, train_mb_size: 128}
threads: 1
seeds: [0, 1, 2]
search: {seeds: [10], experiences: 3, validation: 0.1}
baseline: gpm

methods:
  consolidation:
    plugins: [ConsolidationPlugin]
    grid: {optimizer.lr: [0.1, 0.3]}
  protection:
    optimizer: {lr: 0.3}
    plugins: [{type: SubspaceProtectionPlugin, strength: 5}]
  both:
    optimizer: {lr: 0.3}
    plugins: [{type: CurvaturePathPlugin, damping: 0.1, weight: 3}, {type: SubspaceProtectionPlugin, strength: 2}]
  path:
    plugins: [CurvaturePathPlugin]
  line:
    plugins: [{type: CurvaturePathPlugin, curvature: identity, position: 0.7}]
  fisher_diagonal:
    optimizer: {lr: 0.3}
    plugins: [{type: CurvaturePathPlugin, curvature: fisher_diagonal, damping: 0.3}]
  gpm:
    optimizer: {lr: 0.3}
    plugins: [{type: GPMPlugin, threshold: [0.9, 0.998], samples: 2000}]
  joint:
    optimizer: {lr: 0.5}
    strategy: JointTraining
  naive:
    strategy: Naive
  ewc:
    strategy: {type: EWC, ewc_lambda: 100, mode: online, decay_factor: 0.8}
  si:
    optimizer: {lr: 0.2}
    strategy: {type: SynapticIntelligence, si_lambda: 10, eps: 0.1}
  lwf:
    optimizer: {lr: 0.05}
    strategy: {type: LwF, alpha: 3, temperature: 2}
  agem:
    strategy: {type: AGEM, patterns_per_exp: 200, sample_size: 128}
  replay:
    optimizer: {lr: 0.15}
    strategy: {type: Replay, mem_size: 2000}
