benchmark:
  type: PermutedMNIST
  return_task_id: false
  seed: 0
  dataset_root: null
  n_experiences: 10
  train_transform: null
  eval_transform: null
model:
  type: MLP
  input_size: 784
  width: 100
  depth: 2
  classes: 10
  bias: true
optimizer:
  type: SGD
  lr: 0.3
  momentum: 0.0
  dampening: 0.0
  weight_decay: 0.0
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
metrics:
- type: accuracy_metrics
  minibatch: false
  epoch: true
  epoch_running: false
  experience: false
  stream: true
  trained_experience: false
- type: loss_metrics
  minibatch: false
  epoch: true
  epoch_running: false
  experience: false
  stream: true
validation: 0.0
shortened: null
device: auto
threads: 1
bfloat16: false
compile: false
loggers: []
forward_transfer: false
methods:
  consolidation:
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
    model:
      type: MLP
      input_size: 784
      width: 100
      depth: 2
      classes: 10
      bias: true
    optimizer:
      type: SGD
      lr: 0.3
      momentum: 0.0
      dampening: 0.0
      weight_decay: 0.0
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
    training:
      train_mb_size: 128
      train_epochs: 5
      eval_mb_size: 256
      eval_every: -1
    accumulate: 1
    grid:
    - optimizer.lr:
      - 0.3
seeds:
- 0
- 1
- 2
orders: []
