benchmark:
  type: SplitText
  text_column: text
  label_column: category
  max_length: 32
  return_task_id: false
  seed: 0
  fixed_class_order: null
  first_experience_classes: null
  train_file: banking77/train.csv
  test_file: banking77/test.csv
  tokenizer: sentence-transformers/all-MiniLM-L6-v2
  n_experiences: 7
model:
  type: PretrainedText
  task_heads: false
  frozen: false
  name: sentence-transformers/all-MiniLM-L6-v2
optimizer:
  type: AdamW
  lr: 5.0e-05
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
validation: 0.0
shortened:
  share: 0.3
  experiences: null
device: auto
threads: 1
bfloat16: true
compile: false
loggers: []
forward_transfer: false
methods:
  frozen:
    strategy:
      type: Naive
    plugins:
    - type: GaussianHeadPlugin
      layer: null
      carry: true
      rollback: true
    model:
      type: PretrainedText
      task_heads: false
      frozen: true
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
  ours:
    strategy:
      type: Naive
    plugins:
    - type: ConsolidationPlugin
      strength: 1.0
      samples: 2000
      parameters: null
      rank: 128
      outputs: null
      pretrained: null
    - type: GaussianHeadPlugin
      layer: null
      carry: true
      rollback: true
    model:
      type: PretrainedText
      task_heads: false
      frozen: false
      name: sentence-transformers/all-MiniLM-L6-v2
    optimizer:
      type: AdamW
      lr: 5.0e-05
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
      - 5.0e-05
seeds:
- 0
orders:
- 0
