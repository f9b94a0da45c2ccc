benchmark:
  type: SplitCIFAR100
  n_experiences: 3
  return_task_id: true
  class_ids_from_zero_in_each_exp: true
  fixed_class_order:
  - 44
  - 19
  - 93
  - 90
  - 71
  - 69
  - 37
  - 95
  - 53
  - 91
  - 81
  - 42
  - 80
  - 85
  - 74
  - 56
  - 76
  - 63
  - 82
  - 40
  - 26
  - 92
  - 57
  - 10
  - 16
  - 66
  - 89
  - 41
  - 97
  - 8
  seed: 0
model:
  type: MultiHeadCNN
  width: 32
optimizer:
  type: SGD
  lr: 0.01
  momentum: 0.9
scheduler: {}
criterion:
  type: CrossEntropyLoss
training:
  eval_mb_size: 256
  train_epochs: 5
  train_mb_size: 128
metrics:
- type: accuracy_metrics
  epoch: true
  stream: true
- type: loss_metrics
  epoch: true
  stream: true
validation: 0.1
device: auto
threads: 1
bfloat16: false
compile: false
methods:
  protection:
    strategy:
      type: Naive
    plugins:
    - type: SubspaceProtectionPlugin
      strength: 50.0
seeds:
- 10
