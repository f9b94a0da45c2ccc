benchmark:
  type: SplitText
  text_column: text
  label_column: category
  max_length: 32
  return_task_id: true
  seed: 0
  fixed_class_order:
  - 49
  - 53
  - 5
  - 33
  - 65
  - 62
  - 51
  - 38
  - 61
  - 45
  - 27
  - 64
  - 17
  - 36
  - 8
  - 48
  - 6
  - 39
  - 70
  - 16
  - 34
  - 67
  - 58
  - 69
  - 9
  - 19
  - 60
  - 46
  - 4
  - 43
  - 21
  - 30
  - 35
  - 50
  - 22
  - 66
  - 20
  - 59
  - 13
  - 44
  - 55
  - 28
  - 73
  - 57
  first_experience_classes: null
  train_file: banking77/train.csv
  test_file: banking77/test.csv
  tokenizer: sentence-transformers/all-MiniLM-L6-v2
  n_experiences: 4
model:
  type: PretrainedText
  task_heads: true
  frozen: false
  name: sentence-transformers/all-MiniLM-L6-v2
optimizer:
  type: AdamW
  lr: 0.0005
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.01
  amsgrad: false
  maximize: false
  foreach: null
  capturable: false
  differentiable: false
  fused: true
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
validation: 0.1
device: auto
threads: 1
bfloat16: true
compile: false
loggers: []
forward_transfer: false
methods:
  fine_tuned:
    strategy:
      type: Naive
    plugins: []
    model:
      type: PretrainedText
      task_heads: true
      frozen: false
      name: sentence-transformers/all-MiniLM-L6-v2
    optimizer:
      type: AdamW
      lr: 0.0002
      betas:
      - 0.9
      - 0.999
      eps: 1.0e-08
      weight_decay: 0.01
      amsgrad: false
      maximize: false
      foreach: null
      capturable: false
      differentiable: false
      fused: true
    criterion:
      type: CrossEntropyLoss
      weight: null
      size_average: null
      ignore_index: -100
      reduce: null
      reduction: mean
      label_smoothing: 0.0
    training:
      train_mb_size: 16
      train_epochs: 1
      eval_mb_size: 64
      eval_every: -1
    accumulate: 1
    grid:
    - optimizer.lr:
      - 0.0002
    - optimizer.lr:
      - 0.0005
  frozen:
    strategy:
      type: Naive
    plugins: []
    model:
      type: PretrainedText
      task_heads: true
      frozen: true
      name: sentence-transformers/all-MiniLM-L6-v2
    optimizer:
      type: AdamW
      lr: 0.01
      betas:
      - 0.9
      - 0.999
      eps: 1.0e-08
      weight_decay: 0.01
      amsgrad: false
      maximize: false
      foreach: null
      capturable: false
      differentiable: false
      fused: true
    criterion:
      type: CrossEntropyLoss
      weight: null
      size_average: null
      ignore_index: -100
      reduce: null
      reduction: mean
      label_smoothing: 0.0
    training:
      train_mb_size: 16
      train_epochs: 1
      eval_mb_size: 64
      eval_every: -1
    accumulate: 1
    grid:
    - optimizer.lr:
      - 0.01
    - optimizer.lr:
      - 0.03
  path:
    strategy:
      type: Naive
    plugins:
    - type: CurvaturePathPlugin
      position: null
      weight: 1.0
      curvature: kronecker
      damping: 0.03
      samples: 400
      rank: 128
      parameters: null
    model:
      type: PretrainedText
      task_heads: true
      frozen: false
      name: sentence-transformers/all-MiniLM-L6-v2
    optimizer:
      type: AdamW
      lr: 0.0002
      betas:
      - 0.9
      - 0.999
      eps: 1.0e-08
      weight_decay: 0.01
      amsgrad: false
      maximize: false
      foreach: null
      capturable: false
      differentiable: false
      fused: true
    criterion:
      type: CrossEntropyLoss
      weight: null
      size_average: null
      ignore_index: -100
      reduce: null
      reduction: mean
      label_smoothing: 0.0
    training:
      train_mb_size: 16
      train_epochs: 1
      eval_mb_size: 64
      eval_every: -1
    accumulate: 1
    grid:
    - optimizer.lr:
      - 0.0002
    - optimizer.lr:
      - 0.0005
  protection:
    strategy:
      type: Naive
    plugins:
    - type: SubspaceProtectionPlugin
      strength: 5.0
      projection: soft
      curvature: kronecker
      k: 50
      samples: 400
      parameters: null
      freeze_statistics: true
      fast_kernels: true
      rank: 128
    model:
      type: PretrainedText
      task_heads: true
      frozen: false
      name: sentence-transformers/all-MiniLM-L6-v2
    optimizer:
      type: AdamW
      lr: 0.0002
      betas:
      - 0.9
      - 0.999
      eps: 1.0e-08
      weight_decay: 0.01
      amsgrad: false
      maximize: false
      foreach: null
      capturable: false
      differentiable: false
      fused: true
    criterion:
      type: CrossEntropyLoss
      weight: null
      size_average: null
      ignore_index: -100
      reduce: null
      reduction: mean
      label_smoothing: 0.0
    training:
      train_mb_size: 16
      train_epochs: 1
      eval_mb_size: 64
      eval_every: -1
    accumulate: 1
    grid:
    - optimizer.lr:
      - 0.0002
    - optimizer.lr:
      - 0.0005
seeds:
- 0
