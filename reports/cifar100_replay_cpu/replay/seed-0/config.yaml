benchmark:
  type: HalfFirstCIFAR100
  steps: 5
  seed: 1993
model:
  type: IcarlNet
  num_classes: 100
  n: 2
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
  replay:
    strategy:
      type: Naive
    plugins:
    - type: schedule.CosineEpochs
      first: 20
      later: 10
    - type: ReplayPlugin
      mem_size: 2000
      storage_policy:
        type: ClassBalancedBuffer
        max_size: 2000
        adaptive_size: false
        total_num_classes: 100
seeds:
- 0
