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
metrics: []
validation: 0.0
shortened: null
online: null
device: auto
threads: 1
bfloat16: false
compile: false
cache_features: true
loggers: []
forward_transfer: false
methods:
  podnet:
    strategy:
      type: benchmarks.studies.graphed.GraphedPODNet
      first_weights: reports/cifar100_podnet_code/first-weights.pt
      fused: true
      finetune_epochs: 20
    plugins: []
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
      eval_mb_size: 1000
      train_epochs: 160
      train_mb_size: 128
    accumulate: 1
  podnet_eopc:
    strategy:
      type: benchmarks.studies.graphed.GraphedPODNet
      first_weights: reports/cifar100_podnet_code/first-weights.pt
      fused: true
      finetune_epochs: 20
    plugins:
    - type: EOPCPlugin
      recipe: default
      plot_path: false
      plot_plane: false
      batch_size: null
      progress: true
      family: fourier
      switch_point: auto
      head_start: auto
      head_scale: 1.0
      frequencies: 4
      epochs: auto
      budget: 0.3333333333333333
      lr: auto
      lr_milestones: []
      weight_decay: 0.0
      gradient_clamp: 5.0
      points: 2
      sampling: random
      late_loss: all
      feature_weight: 1.0
      area_weight: 0.001
      radius: 0.0
      noise: surface
      ensemble_points: 10
      ensemble_width: 0.1
      ensemble_sampling: grid
      ensemble_radius: 0.0
      radius_unit: absolute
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
      eval_mb_size: 1000
      train_epochs: 160
      train_mb_size: 128
    accumulate: 1
seeds:
- 0
orders: []
