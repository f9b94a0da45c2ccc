benchmark:
  type: HalfFirstCIFAR100
  steps: 5
  classes: 100
  augmentation: podnet
  seed: 1993
  dataset_root: null
model:
  type: DyToxTransformer
  image_size: 32
  patch_size: 4
  width: 96
  depth: 2
  heads: 4
  drop_path: 0.1
optimizer:
  type: AdamW
  lr: 0.001
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 1.0e-06
  amsgrad: false
  maximize: false
  foreach: null
  capturable: false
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
  dytox:
    strategy:
      type: benchmarks.studies.graphed.GraphedDyTox
      first_weights: null
      fused: false
      first_epochs: 40
      finetune_epochs: 20
      finetune_lr: 0.0001
      repeats: 1
    plugins: []
    model:
      type: DyToxTransformer
      image_size: 32
      patch_size: 4
      width: 96
      depth: 2
      heads: 4
      drop_path: 0.1
    optimizer:
      type: AdamW
      lr: 0.001
      betas:
      - 0.9
      - 0.999
      eps: 1.0e-08
      weight_decay: 1.0e-06
      amsgrad: false
      maximize: false
      foreach: null
      capturable: false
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
      train_epochs: 25
      train_mb_size: 128
    accumulate: 1
  dytox_eopc:
    strategy:
      type: benchmarks.studies.graphed.GraphedDyTox
      first_weights: null
      fused: false
      first_epochs: 40
      finetune_epochs: 20
      finetune_lr: 0.0001
      repeats: 1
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
      type: DyToxTransformer
      image_size: 32
      patch_size: 4
      width: 96
      depth: 2
      heads: 4
      drop_path: 0.1
    optimizer:
      type: AdamW
      lr: 0.001
      betas:
      - 0.9
      - 0.999
      eps: 1.0e-08
      weight_decay: 1.0e-06
      amsgrad: false
      maximize: false
      foreach: null
      capturable: false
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
      train_epochs: 25
      train_mb_size: 128
    accumulate: 1
seeds:
- 0
- 1
orders: []
