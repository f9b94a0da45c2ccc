benchmark:
  type: SplitCIFAR100
  first_exp_with_half_classes: false
  return_task_id: true
  seed: 0
  fixed_class_order: null
  shuffle: true
  class_ids_from_zero_in_each_exp: true
  class_ids_from_zero_from_first_exp: false
  dataset_root: null
  n_experiences: 10
model:
  type: MultiHeadCNN
  channels: 3
  image_size: 32
  width: 32
optimizer:
  type: SGD
  lr: 0.02
  momentum: 0.9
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
      type: MultiHeadCNN
      channels: 3
      image_size: 32
      width: 32
    optimizer:
      type: SGD
      lr: 0.02
      momentum: 0.9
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
seeds:
- 0
- 1
- 2
orders: []
