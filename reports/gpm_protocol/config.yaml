benchmark:
  type: PermutedMNIST
  n_experiences: 10
  seed: 0
model:
  type: MLP
  width: 100
  bias: false
optimizer:
  type: SGD
  lr: 0.01
criterion:
  type: CrossEntropyLoss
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
  gpm:
    strategy:
      type: Naive
    plugins:
    - type: GPMPlugin
      threshold:
      - 0.95
      - 0.99
      - 0.99
      samples: 300
    model:
      type: MLP
      width: 100
      bias: false
    optimizer:
      type: SGD
      lr: 0.01
    criterion:
      type: CrossEntropyLoss
    training:
      eval_mb_size: 256
      train_epochs: 5
      train_mb_size: 10
seeds:
- 0
- 1
- 2
