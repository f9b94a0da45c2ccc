benchmark:
  type: SplitCIFAR100
  first_exp_with_half_classes: false
  return_task_id: false
  seed: 2
  fixed_class_order: null
  shuffle: true
  class_ids_from_zero_in_each_exp: false
  class_ids_from_zero_from_first_exp: true
  dataset_root: null
  n_experiences: 10
model:
  type: ConvNet
  channels: 3
  width: 32
  depth: 4
  classes: 100
  task_heads: false
optimizer:
  type: SGD
  lr: 0.05
  momentum: 0.9
  dampening: 0.0
  weight_decay: 0.0005
  nesterov: false
  maximize: false
  foreach: null
  differentiable: false
  fused: null
criterion:
  type: CrossEntropyLoss
  weight: null
  size_average: null
  ignore_index: -100
  reduce: null
  reduction: mean
  label_smoothing: 0.0
metrics: []
validation: 0.0
shortened: null
device: auto
threads: 1
bfloat16: true
compile: false
loggers: []
forward_transfer: false
methods:
  ours:
    strategy:
      type: Naive
    plugins:
    - type: ConsolidationPlugin
      strength: 1.0
      samples: 2000
      parameters: null
      rank: 128
      outputs: null
      pretrained: null
    - type: GaussianHeadPlugin
      layer: null
      carry: true
      rollback: true
    model:
      type: ConvNet
      channels: 3
      width: 32
      depth: 4
      classes: 100
      task_heads: false
    optimizer:
      type: SGD
      lr: 0.05
      momentum: 0.9
      dampening: 0.0
      weight_decay: 0.0005
      nesterov: false
      maximize: false
      foreach: null
      differentiable: false
      fused: null
    scheduler:
      type: CosineAnnealingLR
      eta_min: 0.0
      last_epoch: -1
      T_max: 10
    criterion:
      type: CrossEntropyLoss
      weight: null
      size_average: null
      ignore_index: -100
      reduce: null
      reduction: mean
      label_smoothing: 0.0
    training:
      train_mb_size: 64
      train_epochs: 10
      eval_mb_size: 250
      eval_every: -1
    accumulate: 1
    grid:
    - optimizer.lr:
      - 0.05
seeds:
- 0
orders:
- 0
- 1
- 2
