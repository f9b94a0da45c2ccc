benchmark:
  type: HalfFirstCIFAR100
  steps: 5
  seed: 1993
model:
  type: PODResNet
optimizer:
  type: SGD
  lr: 0.1
  momentum: 0.9
  weight_decay: 0.0005
scheduler: {}
criterion:
  type: CrossEntropyLoss
training:
  eval_mb_size: 256
  train_epochs: 160
  train_mb_size: 128
  finetune_epochs: 20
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
  podnet_eopc:
    strategy:
      type: PODNet
    plugins:
    - type: EOPCPlugin
seeds:
- 0
