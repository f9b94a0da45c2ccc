benchmark:
  type: PermutedMNIST
  n_experiences: 2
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
      solver: lanczos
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
      train_epochs: 2
      train_mb_size: 128
    grid:
    - plugins.0.solver:
      - lanczos
    - plugins.0.solver:
      - track
  dominant:
    strategy:
      type: Naive
    plugins:
    - type: SubspaceProjectionPlugin
      subspace: dominant
      k: 10
      solver: lanczos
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
      train_epochs: 2
      train_mb_size: 128
    grid:
    - plugins.0.solver:
      - lanczos
    - plugins.0.solver:
      - track
  sgd:
    strategy:
      type: Naive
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
      train_epochs: 2
      train_mb_size: 128
seeds:
- 0
