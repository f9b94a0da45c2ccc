benchmark:
  type: HalfFirstCIFAR100
  steps: 5
  classes: 100
  augmentation: podnet
  seed: 1993
  dataset_root: null
model:
  type: PODResNet
  layout: cifar
  blocks: null
  width: null
  proxies: 10
optimizer:
  type: SGD
  lr: 0.1
  momentum: 0.9
  dampening: 0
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
device: auto
threads: 1
bfloat16: false
compile: false
loggers: []
forward_transfer: false
methods:
  podnet_eopc:
    strategy:
      type: PODNet
      flat_weight: 1.0
      spatial_weight: 3.0
      margin: 0.0
      gradient_clamp: 5.0
      finetune_lr: 0.05
      first_epochs: null
      finetune_epochs: 20
      exemplars_per_class: 20
      mem_size: null
      evaluation: classifier
      mixed_precision: true
      num_workers: 0
    plugins:
    - type: EOPCPlugin
      recipe: code
      family: fourier
      switch_point: 0.75
      head_start: kaiming
      head_scale: 1.0
      frequencies: 4
      epochs: 20
      lr: 0.1
      lr_milestones: []
      weight_decay: 0.0
      gradient_clamp: 5.0
      points: 10
      sampling: grid
      late_loss: all
      feature_weight: 1.0
      area_weight: 0.1
      radius: 6.0
      noise: surface
      ensemble_points: 10
      ensemble_width: 0.1
      ensemble_sampling: grid
      ensemble_radius: 6.0
      radius_unit: absolute
      plot_path: false
      plot_plane: false
      batch_size: null
      progress: true
    model:
      type: PODResNet
      layout: cifar
      blocks: null
      width: null
      proxies: 10
    optimizer:
      type: SGD
      lr: 0.1
      momentum: 0.9
      dampening: 0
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
    training:
      train_mb_size: 128
      train_epochs: 160
      eval_mb_size: 256
      eval_every: -1
      peval_mode: epoch
    accumulate: 1
seeds:
- 0
orders: []
