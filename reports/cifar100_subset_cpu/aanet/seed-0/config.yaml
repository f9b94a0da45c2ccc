benchmark:
  type: HalfFirstCIFAR100
  classes: 20
  steps: 5
  seed: 1993
model:
  type: PODResNet
  blocks: 2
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
  train_epochs: 10
  train_mb_size: 64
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
  aanet:
    strategy:
      type: AANet
      first_epochs: 20
      finetune_epochs: 10
    plugins: []
seeds:
- 0
