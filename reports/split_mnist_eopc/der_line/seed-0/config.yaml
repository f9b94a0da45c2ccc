benchmark:
  type: SplitMNIST
  n_experiences: 5
  fixed_class_order:
  - 0
  - 1
  - 2
  - 3
  - 4
  - 5
  - 6
  - 7
  - 8
  - 9
  seed: 0
model:
  type: MLP
  width: 100
optimizer:
  type: SGD
  lr: 0.1
scheduler: {}
criterion:
  type: CrossEntropyLoss
training:
  eval_mb_size: 256
  train_epochs: 1
  train_mb_size: 128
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
  der_line:
    strategy:
      type: DER
      mem_size: 200
    plugins:
    - type: EOPCPlugin
      family: line
seeds:
- 0
