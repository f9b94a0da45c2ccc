benchmark:
  type: SplitCIFAR10
  n_experiences: 5
  return_task_id: true
  class_ids_from_zero_in_each_exp: true
  seed: 0
model:
  type: MultiHeadCNN
  width: 32
optimizer:
  type: SGD
  lr: 0.001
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
  bulk:
    strategy:
      type: Naive
    plugins:
    - type: SubspaceProjectionPlugin
      subspace: bulk
      k: 2
    - type: HessianSpectrumPlugin
      k: 2
      every: 98
      samples: 500
      tolerance: 0.1
    model:
      type: MultiHeadCNN
      width: 32
    optimizer:
      type: SGD
      lr: 0.001
    criterion:
      type: CrossEntropyLoss
    training:
      eval_mb_size: 256
      train_epochs: 5
      train_mb_size: 128
  dominant:
    strategy:
      type: Naive
    plugins:
    - type: SubspaceProjectionPlugin
      subspace: dominant
      k: 2
    - type: HessianSpectrumPlugin
      k: 2
      every: 98
      samples: 500
      tolerance: 0.1
    model:
      type: MultiHeadCNN
      width: 32
    optimizer:
      type: SGD
      lr: 0.001
    criterion:
      type: CrossEntropyLoss
    training:
      eval_mb_size: 256
      train_epochs: 5
      train_mb_size: 128
  joint:
    strategy:
      type: JointTraining
    plugins: []
    model:
      type: MultiHeadCNN
      width: 32
    optimizer:
      type: SGD
      lr: 0.001
    criterion:
      type: CrossEntropyLoss
    training:
      eval_mb_size: 256
      train_epochs: 5
      train_mb_size: 128
  sgd:
    strategy:
      type: Naive
    plugins:
    - type: HessianSpectrumPlugin
      k: 2
      every: 98
      samples: 500
      tolerance: 0.1
    model:
      type: MultiHeadCNN
      width: 32
    optimizer:
      type: SGD
      lr: 0.001
    criterion:
      type: CrossEntropyLoss
    training:
      eval_mb_size: 256
      train_epochs: 5
      train_mb_size: 128
seeds:
- 0
- 1
- 2
