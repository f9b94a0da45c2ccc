benchmark:
  type: HalfFirstCIFAR100
  classes: 20
  steps: 5
  seed: 1993
model:
  type: networks.densenet
  classes: 100
optimizer:
  type: SGD
  lr: 2.0
  momentum: 0.9
  weight_decay: 5.0e-05
scheduler:
  type: CosineAnnealingLR
  T_max: 15
criterion:
  type: CrossEntropyLoss
training:
  eval_mb_size: 256
  buffer_transform: null
  fixed_memory: true
  train_epochs: 15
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
  densenet:
    strategy:
      type: ICaRL
      memory_size: 20
      fixed_memory: false
      buffer_transform:
        type: Compose
        transforms:
        - type: RandomCrop
          size: 32
          padding: 4
        - type: RandomHorizontalFlip
    plugins: []
seeds:
- 0
