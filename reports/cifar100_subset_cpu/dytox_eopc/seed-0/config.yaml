benchmark:
  type: HalfFirstCIFAR100
  classes: 20
  steps: 5
  seed: 1993
model:
  type: DyToxTransformer
  width: 64
  depth: 2
  heads: 4
optimizer:
  type: AdamW
  lr: 0.001
  weight_decay: 1.0e-06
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
  dytox_eopc:
    strategy:
      type: DyTox
      first_epochs: 30
      finetune_epochs: 10
      finetune_lr: 0.0001
      warmup_epochs: 1
      repeats: 1
    plugins:
    - type: EOPCPlugin
seeds:
- 0
