benchmark:
  type: PermutedMNIST
  n_experiences: 10
  train_transform: null
  eval_transform: null
  seed: 0
model:
  type: MLP
  width: 100
optimizer:
  type: Adam
  lr: 0.002
scheduler:
  type: CosineAnnealingLR
  T_max: 5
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
  adam:
    strategy:
      type: Naive
    plugins:
    - type: SubspaceProtectionPlugin
      samples: 10000
      strength: 10.0
seeds:
- 10
