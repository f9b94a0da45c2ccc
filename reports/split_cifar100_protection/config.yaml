benchmark:
  type: SplitCIFAR100
  n_experiences: 10
  return_task_id: true
  class_ids_from_zero_in_each_exp: true
  seed: 0
model:
  type: MultiHeadCNN
  width: 32
optimizer:
  type: SGD
  lr: 0.02
  momentum: 0.9
criterion:
  type: CrossEntropyLoss
metrics:
- type: accuracy_metrics
  epoch: true
  stream: true
- type: loss_metrics
  epoch: true
  stream: true
validation: 0.0
device: auto
threads: 1
bfloat16: false
compile: false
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
      strength: 1.0
      projection: soft
      curvature: kronecker
      k: 50
      samples: 2000
      parameters: null
      freeze_statistics: true
      fast_kernels: true
      rank: 128
    model:
      type: MultiHeadCNN
      channels: 3
      image_size: 32
      width: 32
    optimizer:
      type: SGD
      lr: 0.02
      momentum: 0.9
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
      train_epochs: 5
      eval_mb_size: 256
      eval_every: -1
    accumulate: 1
  ewc:
    strategy:
      type: EWC
      ewc_lambda: 10.0
    plugins: []
    model:
      type: MultiHeadCNN
      width: 32
    optimizer:
      type: SGD
      lr: 0.01
      momentum: 0.9
    criterion:
      type: CrossEntropyLoss
    training:
      eval_mb_size: 256
      train_epochs: 5
      train_mb_size: 128
  gpm:
    strategy:
      type: Naive
    plugins:
    - type: GPMPlugin
      threshold: 0.93
    model:
      type: MultiHeadCNN
      width: 32
    optimizer:
      type: SGD
      lr: 0.02
      momentum: 0.9
    criterion:
      type: CrossEntropyLoss
    training:
      eval_mb_size: 256
      train_epochs: 5
      train_mb_size: 128
  naive:
    strategy:
      type: Naive
    plugins: []
    model:
      type: MultiHeadCNN
      width: 32
    optimizer:
      type: SGD
      lr: 0.02
      momentum: 0.9
    criterion:
      type: CrossEntropyLoss
    training:
      eval_mb_size: 256
      train_epochs: 5
      train_mb_size: 128
  path:
    strategy:
      type: Naive
    plugins:
    - type: CurvaturePathPlugin
      position: null
      weight: 3.0
      curvature: kronecker
      damping: 0.03
      samples: 2000
      rank: 128
      parameters: null
    model:
      type: MultiHeadCNN
      channels: 3
      image_size: 32
      width: 32
    optimizer:
      type: SGD
      lr: 0.02
      momentum: 0.9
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
      train_epochs: 5
      eval_mb_size: 256
      eval_every: -1
    accumulate: 1
  protection:
    strategy:
      type: Naive
    plugins:
    - type: SubspaceProtectionPlugin
      strength: 15.0
    model:
      type: MultiHeadCNN
      width: 32
    optimizer:
      type: SGD
      lr: 0.02
      momentum: 0.9
    criterion:
      type: CrossEntropyLoss
    training:
      eval_mb_size: 256
      train_epochs: 5
      train_mb_size: 128
seeds:
- 0
- 1
- 2
