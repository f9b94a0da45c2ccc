benchmark:
  type: SplitMNIST
  return_task_id: false
  seed: 103
  fixed_class_order: null
  shuffle: true
  class_ids_from_zero_in_each_exp: false
  class_ids_from_zero_from_first_exp: false
  dataset_root: null
  n_experiences: 5
model:
  type: MLP
  input_size: 784
  width: 100
  depth: 2
  classes: 10
  bias: true
optimizer:
  type: SGD
  lr: 0.1
  momentum: 0
  dampening: 0
  weight_decay: 0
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
  curvature:
    strategy:
      type: Replay
      mem_size: 200
    plugins:
    - type: EOPCPlugin
      recipe: default
      plot_path: false
      plot_plane: false
      batch_size: null
      progress: true
      family: curvature
      switch_point: auto
      head_start: auto
      head_scale: 1.0
      frequencies: 4
      epochs: 3
      budget: 0.3333333333333333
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
    model:
      type: MLP
      input_size: 784
      width: 100
      depth: 2
      classes: 10
      bias: true
    optimizer:
      type: SGD
      lr: 0.1
      momentum: 0
      dampening: 0
      weight_decay: 0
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
      train_epochs: 1
      eval_mb_size: 256
      eval_every: -1
    accumulate: 1
    grid:
    - benchmark.seed:
      - 101
    - benchmark.seed:
      - 102
    - benchmark.seed:
      - 103
  fourier:
    strategy:
      type: Replay
      mem_size: 200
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
      type: MLP
      input_size: 784
      width: 100
      depth: 2
      classes: 10
      bias: true
    optimizer:
      type: SGD
      lr: 0.1
      momentum: 0
      dampening: 0
      weight_decay: 0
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
      train_epochs: 1
      eval_mb_size: 256
      eval_every: -1
    accumulate: 1
    grid:
    - benchmark.seed:
      - 101
    - benchmark.seed:
      - 102
    - benchmark.seed:
      - 103
  line:
    strategy:
      type: Replay
      mem_size: 200
    plugins:
    - type: EOPCPlugin
      recipe: default
      plot_path: false
      plot_plane: false
      batch_size: null
      progress: true
      family: line
      switch_point: auto
      head_start: auto
      head_scale: 1.0
      frequencies: 4
      epochs: 3
      budget: 0.3333333333333333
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
    model:
      type: MLP
      input_size: 784
      width: 100
      depth: 2
      classes: 10
      bias: true
    optimizer:
      type: SGD
      lr: 0.1
      momentum: 0
      dampening: 0
      weight_decay: 0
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
      train_epochs: 1
      eval_mb_size: 256
      eval_every: -1
    accumulate: 1
    grid:
    - benchmark.seed:
      - 101
    - benchmark.seed:
      - 102
    - benchmark.seed:
      - 103
  replay:
    strategy:
      type: Replay
      mem_size: 200
    plugins: []
    model:
      type: MLP
      input_size: 784
      width: 100
      depth: 2
      classes: 10
      bias: true
    optimizer:
      type: SGD
      lr: 0.1
      momentum: 0
      dampening: 0
      weight_decay: 0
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
      train_epochs: 1
      eval_mb_size: 256
      eval_every: -1
    accumulate: 1
    grid:
    - benchmark.seed:
      - 101
    - benchmark.seed:
      - 102
    - benchmark.seed:
      - 103
seeds:
- 0
- 1
orders: []
