benchmark:
  type: PermutedMNIST
  return_task_id: false
  seed: 0
  dataset_root: null
  n_experiences: 50
  train_transform: null
  eval_transform: null
clip_gradient_norm: null
accumulate: 1
early_stopping: null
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
  train_mb_size: 128
  train_epochs: 5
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
device: auto
threads: 1
bfloat16: false
compile: false
loggers: []
forward_transfer: false
methods:
  both:
    strategy:
      type: Naive
    plugins:
    - type: CurvaturePathPlugin
      position: null
      weight: 3.0
      curvature: kronecker
      damping: 0.1
      samples: 2000
      rank: 128
      parameters: null
    - type: SubspaceProtectionPlugin
      strength: 2.0
      projection: soft
      curvature: kronecker
      k: 50
      samples: 2000
      parameters: null
      freeze_statistics: true
      fast_kernels: true
      rank: 128
seeds:
- 0
