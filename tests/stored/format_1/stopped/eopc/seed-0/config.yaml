benchmark:
  type: tests.experiments.tiny_images.stream
clip_gradient_norm: null
accumulate: 1
early_stopping: null
model:
  type: tests.experiments.tiny_images.network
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
device: cpu
threads: 1
bfloat16: false
compile: false
loggers: []
forward_transfer: false
methods:
  eopc:
    strategy:
      type: Replay
      mem_size: 8
    plugins:
    - type: EOPCPlugin
      recipe: default
      family: fourier
      switch_point: auto
      head_start: auto
      head_scale: 1.0
      frequencies: 4
      epochs: 3
      lr: 0.01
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
      plot_path: false
      plot_plane: false
      batch_size: null
      progress: true
seeds:
- 0
