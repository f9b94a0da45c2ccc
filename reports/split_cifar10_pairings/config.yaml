benchmark:
  type: SplitCIFAR10
  n_experiences: 5
  return_task_id: true
  class_ids_from_zero_in_each_exp: true
  seed: 4
model:
  type: MultiHeadCNN
  width: 32
optimizer:
  type: SGD
  lr: 0.001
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
  sgd:
    strategy:
      type: Naive
    plugins: []
    model:
      type: MultiHeadCNN
      width: 32
    optimizer:
      type: SGD
      lr: 0.001
    criterion:
      type: CrossEntropyLoss
    training:
      eval_mb_size: 256
      train_epochs: 5
      train_mb_size: 128
    grid:
    - benchmark.seed:
      - 1
    - benchmark.seed:
      - 2
    - benchmark.seed:
      - 3
    - benchmark.seed:
      - 4
seeds:
- 0
