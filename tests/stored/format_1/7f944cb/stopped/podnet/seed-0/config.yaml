benchmark:
  type: tests.experiments.tiny_images.stream
clip_gradient_norm: null
accumulate: 1
early_stopping: null
model:
  type: PODResNet
  layout: cifar
  blocks: 2
  width: 2
  proxies: 2
optimizer:
  type: SGD
  lr: 0.05
  momentum: 0
  dampening: 0
  weight_decay: 0
  nesterov: false
  maximize: false
  foreach: null
  differentiable: false
  fused: null
scheduler: {}
criterion:
  type: CrossEntropyLoss
  weight: null
  size_average: null
  ignore_index: -100
  reduce: null
  reduction: mean
  label_smoothing: 0.0
training:
  train_mb_size: 8
  train_epochs: 2
  eval_mb_size: 256
  eval_every: -1
  peval_mode: epoch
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
validation: 0.25
shortened: null
device: cpu
threads: 1
bfloat16: false
compile: false
loggers: []
forward_transfer: false
methods:
  podnet:
    strategy:
      type: PODNet
      flat_weight: 1.0
      spatial_weight: 3.0
      margin: 0.0
      gradient_clamp: 5.0
      finetune_lr: 0.05
      first_epochs: null
      finetune_epochs: 1
      exemplars_per_class: 2
      mem_size: null
      evaluation: classifier
      mixed_precision: false
      num_workers: 0
    plugins:
    - type: ConsolidationPlugin
      strength: 1.0
      samples: 2000
      parameters: null
      rank: 128
    - type: GaussianHeadPlugin
      layer: null
      carry: true
seeds:
- 0
