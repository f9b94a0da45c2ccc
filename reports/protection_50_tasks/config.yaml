benchmark:
  type: PermutedMNIST
  n_experiences: 50
  train_transform: null
  eval_transform: null
  seed: 0
model:
  type: MLP
  width: 100
optimizer:
  type: SGD
  lr: 0.3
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
      strength: 2.0
      projection: soft
      curvature: kronecker
      k: 50
      samples: 2000
      parameters: null
      freeze_statistics: true
      fast_kernels: true
      rank: 128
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
  gpm:
    strategy:
      type: Naive
    plugins:
    - type: GPMPlugin
      threshold:
      - 0.9
      - 0.998
      samples: 2000
    model:
      type: MLP
      width: 100
    optimizer:
      type: SGD
      lr: 0.3
    criterion:
      type: CrossEntropyLoss
    training:
      eval_mb_size: 256
      train_epochs: 5
      train_mb_size: 128
  protection:
    strategy:
      type: Naive
    plugins:
    - type: SubspaceProtectionPlugin
    model:
      type: MLP
      width: 100
    optimizer:
      type: SGD
      lr: 0.3
    criterion:
      type: CrossEntropyLoss
    training:
      eval_mb_size: 256
      train_epochs: 5
      train_mb_size: 128
seeds:
- 0
