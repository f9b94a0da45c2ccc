benchmark:
  type: SplitText
  text_column: text
  label_column: category
  max_length: 48
  return_task_id: false
  seed: 2
  fixed_class_order: null
  first_experience_classes: null
  train_file: clinc150/train.csv
  test_file: clinc150/test.csv
  tokenizer: sentence-transformers/all-MiniLM-L6-v2
  n_experiences: 10
model:
  type: PretrainedText
  task_heads: false
  frozen: true
  name: sentence-transformers/all-MiniLM-L6-v2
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
      type: PretrainedText
      task_heads: false
      frozen: true
      name: facebook/bart-base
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
    grid:
    - benchmark.tokenizer:
      - facebook/bart-base
      model.name:
      - facebook/bart-base
    - benchmark.tokenizer:
      - sentence-transformers/all-MiniLM-L6-v2
      model.name:
      - sentence-transformers/all-MiniLM-L6-v2
  nearest_mean:
    strategy:
      type: NearestMean
      head: null
    plugins: []
    model:
      type: PretrainedText
      task_heads: false
      frozen: true
      name: facebook/bart-base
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
    grid:
    - benchmark.tokenizer:
      - facebook/bart-base
      model.name:
      - facebook/bart-base
    - benchmark.tokenizer:
      - sentence-transformers/all-MiniLM-L6-v2
      model.name:
      - sentence-transformers/all-MiniLM-L6-v2
  ranpac:
    strategy:
      type: RanPAC
      width: 10000
      ridge: null
      head: null
    plugins: []
    model:
      type: PretrainedText
      task_heads: false
      frozen: true
      name: facebook/bart-base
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
    grid:
    - benchmark.tokenizer:
      - facebook/bart-base
      model.name:
      - facebook/bart-base
    - benchmark.tokenizer:
      - sentence-transformers/all-MiniLM-L6-v2
      model.name:
      - sentence-transformers/all-MiniLM-L6-v2
seeds:
- 0
orders:
- 0
- 1
- 2
