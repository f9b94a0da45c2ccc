benchmark:
  type: tests.experiments.tiny_images.stream
model:
  type: tests.experiments.tiny_images.network
optimizer:
  type: SGD
  lr: 0.02
  momentum: 0.9
scheduler: {}
criterion:
  type: CrossEntropyLoss
training:
  eval_mb_size: 256
  train_mb_size: 8
  train_epochs: 2
metrics:
- type: accuracy_metrics
  epoch: true
  stream: true
- type: loss_metrics
  epoch: true
  stream: true
validation: 0.0
device: cpu
threads: 1
bfloat16: false
compile: false
methods:
  gpm:
    strategy:
      type: Naive
    plugins:
    - type: GPMPlugin
seeds:
- 0
