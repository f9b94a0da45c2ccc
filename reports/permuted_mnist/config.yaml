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
  type: SGD
  lr: 0.01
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
      k: 10
    - type: HessianSpectrumPlugin
      k: 10
      every: 235
      tolerance: 0.05
    model:
      type: MLP
      width: 100
    optimizer:
      type: SGD
      lr: 0.01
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
      k: 10
    - type: HessianSpectrumPlugin
      k: 10
      every: 235
      tolerance: 0.05
    model:
      type: MLP
      width: 100
    optimizer:
      type: SGD
      lr: 0.01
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
      type: MLP
      width: 100
    optimizer:
      type: SGD
      lr: 0.01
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
      k: 10
      every: 235
      tolerance: 0.05
    model:
      type: MLP
      width: 100
    optimizer:
      type: SGD
      lr: 0.01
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
