benchmark:
  type: SplitCIFAR100
  first_exp_with_half_classes: false
  return_task_id: false
  seed: 2
  fixed_class_order: null
  shuffle: true
  class_ids_from_zero_in_each_exp: false
  class_ids_from_zero_from_first_exp: false
  dataset_root: null
  n_experiences: 10
  train_transform:
    type: Compose
    transforms:
    - type: ToTensor
  eval_transform:
    type: Compose
    transforms:
    - type: ToTensor
model:
  type: PretrainedVision
  task_heads: false
  frozen: true
  image_size: null
  normalize: false
  name: vit_base_patch16_224.augreg_in21k
optimizer:
  type: SGD
  lr: 0.01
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
  fecam:
    strategy:
      type: FeCAM
      power: 0.5
      shrinkage: 1.0
      head: null
    plugins: []
    model:
      type: PretrainedVision
      task_heads: false
      frozen: true
      image_size: null
      normalize: false
      name: vit_base_patch16_224.augreg_in21k
    optimizer:
      type: SGD
      lr: 0.01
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
      train_mb_size: 250
      train_epochs: 1
      eval_mb_size: 50
      eval_every: -1
      peval_mode: epoch
    accumulate: 1
  gaussian_head:
    strategy:
      type: Naive
    plugins:
    - type: GaussianHeadPlugin
      layer: null
      carry: true
      rollback: true
      half_life: null
    model:
      type: PretrainedVision
      task_heads: false
      frozen: true
      image_size: null
      normalize: false
      name: vit_base_patch16_224.augreg_in21k
    optimizer:
      type: SGD
      lr: 0.01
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
      train_mb_size: 250
      train_epochs: 1
      eval_mb_size: 50
      eval_every: -1
    accumulate: 1
  nearest_mean:
    strategy:
      type: NearestMean
      head: null
    plugins: []
    model:
      type: PretrainedVision
      task_heads: false
      frozen: true
      image_size: null
      normalize: false
      name: vit_base_patch16_224.augreg_in21k
    optimizer:
      type: SGD
      lr: 0.01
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
      train_mb_size: 250
      train_epochs: 1
      eval_mb_size: 50
      eval_every: -1
      peval_mode: epoch
    accumulate: 1
  ranpac:
    strategy:
      type: RanPAC
      width: 10000
      ridge: null
      head: null
    plugins: []
    model:
      type: PretrainedVision
      task_heads: false
      frozen: true
      image_size: null
      normalize: false
      name: vit_base_patch16_224.augreg_in21k
    optimizer:
      type: SGD
      lr: 0.01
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
      train_mb_size: 250
      train_epochs: 1
      eval_mb_size: 50
      eval_every: -1
      peval_mode: epoch
    accumulate: 1
seeds:
- 0
orders:
- 0
- 1
- 2
