benchmark:
  type: tests.experiments.tiny_images.stream
model:
  type: PODResNet
  blocks: 2
  width: 2
  proxies: 2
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
  finetune_epochs: 1
  exemplars_per_class: 2
  mixed_precision: false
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
  podnet:
    strategy:
      type: PODNet
    plugins:
    - type: EOPCPlugin
      epochs: 1
      switch_point: 0.75
      head_start: trained
seeds:
- 0
