benchmark:
  type: SplitMNIST
  n_experiences: 5
  fixed_class_order:
  - 0
  - 1
  - 2
  - 3
  - 4
  - 5
  - 6
  - 7
  - 8
  - 9
  seed: 0
model:
  type: MLP
  width: 100
optimizer:
  type: SGD
  lr: 0.1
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
  der:
    strategy:
      type: DER
      mem_size: 200
    plugins: []
    model:
      type: MLP
      width: 100
    optimizer:
      type: SGD
      lr: 0.1
    criterion:
      type: CrossEntropyLoss
    training:
      eval_mb_size: 256
      train_epochs: 1
      train_mb_size: 128
  der_eopc:
    strategy:
      type: DER
      mem_size: 200
    plugins:
    - type: EOPCPlugin
      plot_path: true
      plot_plane: true
    model:
      type: MLP
      width: 100
    optimizer:
      type: SGD
      lr: 0.1
    criterion:
      type: CrossEntropyLoss
    training:
      eval_mb_size: 256
      train_epochs: 1
      train_mb_size: 128
  der_line:
    strategy:
      type: DER
      mem_size: 200
    plugins:
    - type: EOPCPlugin
      family: line
    model:
      type: MLP
      width: 100
    optimizer:
      type: SGD
      lr: 0.1
    criterion:
      type: CrossEntropyLoss
    training:
      eval_mb_size: 256
      train_epochs: 1
      train_mb_size: 128
  er_ace:
    strategy:
      type: ER_ACE
      mem_size: 200
      batch_size_mem: 128
    plugins: []
    model:
      type: MLP
      width: 100
    optimizer:
      type: SGD
      lr: 0.1
    criterion:
      type: CrossEntropyLoss
    training:
      eval_mb_size: 256
      train_epochs: 1
      train_mb_size: 128
  er_ace_eopc:
    strategy:
      type: ER_ACE
      mem_size: 200
      batch_size_mem: 128
    plugins:
    - type: EOPCPlugin
    model:
      type: MLP
      width: 100
    optimizer:
      type: SGD
      lr: 0.1
    criterion:
      type: CrossEntropyLoss
    training:
      eval_mb_size: 256
      train_epochs: 1
      train_mb_size: 128
  er_ace_line:
    strategy:
      type: ER_ACE
      mem_size: 200
      batch_size_mem: 128
    plugins:
    - type: EOPCPlugin
      family: line
    model:
      type: MLP
      width: 100
    optimizer:
      type: SGD
      lr: 0.1
    criterion:
      type: CrossEntropyLoss
    training:
      eval_mb_size: 256
      train_epochs: 1
      train_mb_size: 128
  icarl:
    strategy:
      type: ICaRL
      memory_size: 200
    plugins: []
    model:
      type: MLP
      width: 100
    optimizer:
      type: SGD
      lr: 0.1
    criterion:
      type: CrossEntropyLoss
    training:
      eval_mb_size: 256
      buffer_transform: null
      fixed_memory: true
      train_epochs: 1
      train_mb_size: 128
  icarl_eopc:
    strategy:
      type: ICaRL
      memory_size: 200
    plugins:
    - type: EOPCPlugin
    model:
      type: MLP
      width: 100
    optimizer:
      type: SGD
      lr: 0.1
    criterion:
      type: CrossEntropyLoss
    training:
      eval_mb_size: 256
      buffer_transform: null
      fixed_memory: true
      train_epochs: 1
      train_mb_size: 128
  icarl_line:
    strategy:
      type: ICaRL
      memory_size: 200
    plugins:
    - type: EOPCPlugin
      family: line
    model:
      type: MLP
      width: 100
    optimizer:
      type: SGD
      lr: 0.1
    criterion:
      type: CrossEntropyLoss
    training:
      eval_mb_size: 256
      buffer_transform: null
      fixed_memory: true
      train_epochs: 1
      train_mb_size: 128
  replay:
    strategy:
      type: Replay
      mem_size: 200
    plugins: []
    model:
      type: MLP
      width: 100
    optimizer:
      type: SGD
      lr: 0.1
    criterion:
      type: CrossEntropyLoss
    training:
      eval_mb_size: 256
      train_epochs: 1
      train_mb_size: 128
  replay_eopc:
    strategy:
      type: Replay
      mem_size: 200
    plugins:
    - type: EOPCPlugin
    model:
      type: MLP
      width: 100
    optimizer:
      type: SGD
      lr: 0.1
    criterion:
      type: CrossEntropyLoss
    training:
      eval_mb_size: 256
      train_epochs: 1
      train_mb_size: 128
  replay_line:
    strategy:
      type: Replay
      mem_size: 200
    plugins:
    - type: EOPCPlugin
      family: line
    model:
      type: MLP
      width: 100
    optimizer:
      type: SGD
      lr: 0.1
    criterion:
      type: CrossEntropyLoss
    training:
      eval_mb_size: 256
      train_epochs: 1
      train_mb_size: 128
seeds:
- 0
- 1
- 2
