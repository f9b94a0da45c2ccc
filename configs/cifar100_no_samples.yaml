description: New classes on one head with no stored sample, on CIFAR-100 in ten steps, beside frozen features and replay.
cost: 2 to 17 core-minutes a run, and 5 core-hours in all; downloads CIFAR-100
notes: |
  **Shortened:** a four-layer network trains 10 epochs a step, where the published protocol has ResNet-18 and 100
  epochs or more. The frozen methods train only their first step, and get 20 epochs for it. Our methods have no
  settings, and only their learning rate is searched. Replay and iCaRL store 2,000 images.

benchmark: {type: SplitCIFAR100, n_experiences: 10, class_ids_from_zero_from_first_exp: true}
model: {type: ConvNet, classes: 100}
optimizer: {type: SGD, lr: 0.05, momentum: 0.9, weight_decay: 5.0e-4}
scheduler: {type: CosineAnnealingLR, T_max: 10}
training: {train_epochs: 10, train_mb_size: 64, eval_mb_size: 250}
metrics: []
bfloat16: true
threads: 1
orders: [0, 1, 2]
search: {seeds: [100], orders: [100], experiences: 3, share: 0.5, validation: 0.1}
baseline: ours

methods:
  ours:
    plugins: [ConsolidationPlugin, GaussianHeadPlugin]
    grid: &rates {optimizer.lr: [0.015, 0.05, 0.15]}
  not_held: {plugins: [GaussianHeadPlugin], grid: {optimizer.lr: [0.005, 0.015, 0.05]}}
  # It trains as ours does, so it has the rate that ours chose.
  not_carried: {plugins: [ConsolidationPlugin, {type: GaussianHeadPlugin, carry: false}]}
  nearest_mean:
    <<: &once {training: {train_epochs: 20}, scheduler: {T_max: 20}}
    strategy: NearestMean
    grid: *rates
  fecam: {<<: *once, strategy: FeCAM, grid: {strategy.shrinkage: [0.1, 0.3, 1]}}
  streaming_lda: {<<: *once, strategy: StreamingLDA, grid: {strategy.shrinkage_param: [1.0e-5, 1.0e-4, 1.0e-3, 1.0e-2]}}
  lwf_carried:
    strategy: {type: LwF, alpha: 1, temperature: 2}
    plugins: [GaussianHeadPlugin]
    grid: {strategy.alpha: [1, 3, 10, 30, 100]}
  replay: {strategy: {type: Replay, mem_size: 2000}, grid: *rates}
  icarl:
    strategy: {type: ICaRL, memory_size: 2000}
    # Its loss is a mean over 100 outputs, so it needs its authors' large rate and small decay.
    optimizer: {weight_decay: 1.0e-5}
    grid: {optimizer.lr: [0.6, 2, 6]}
  joint: {strategy: JointTraining, grid: *rates}
