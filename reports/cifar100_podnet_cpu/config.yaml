benchmark:
  type: HalfFirstCIFAR100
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
  podnet:
    strategy:
      type: PODNet
    plugins: []
    model:
      type: PODResNet
      blocks: 2
    optimizer:
      type: SGD
      lr: 0.1
      momentum: 0.9
      weight_decay: 0.0005
    criterion:
      type: CrossEntropyLoss
    training:
      eval_mb_size: 256
      first_epochs: 20
      train_epochs: 10
      finetune_epochs: 10
      train_mb_size: 128
  podnet_eopc:
    strategy:
      type: PODNet
    plugins:
    - type: EOPCPlugin
    model:
      type: PODResNet
      blocks: 2
    optimizer:
      type: SGD
      lr: 0.1
      momentum: 0.9
      weight_decay: 0.0005
    criterion:
      type: CrossEntropyLoss
    training:
      eval_mb_size: 256
      first_epochs: 20
      train_epochs: 10
      finetune_epochs: 10
      train_mb_size: 128
  podnet_line:
    strategy:
      type: PODNet
    plugins:
    - type: EOPCPlugin
      family: line
    model:
      type: PODResNet
      blocks: 2
    optimizer:
      type: SGD
      lr: 0.1
      momentum: 0.9
      weight_decay: 0.0005
    criterion:
      type: CrossEntropyLoss
    training:
      eval_mb_size: 256
      first_epochs: 20
      train_epochs: 10
      finetune_epochs: 10
      train_mb_size: 128
seeds:
- 0
- 1
- 2
