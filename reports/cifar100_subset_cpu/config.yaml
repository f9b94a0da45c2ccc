benchmark:
  type: HalfFirstCIFAR100
  classes: 20
  steps: 5
  seed: 1993
model:
  type: IcarlNet
  num_classes: 100
  n: 2
optimizer:
  type: SGD
  lr: 2.0
  momentum: 0.9
  weight_decay: 5.0e-05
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
  aanet:
    strategy:
      type: AANet
      first_epochs: 20
      finetune_epochs: 10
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
      train_epochs: 10
      train_mb_size: 64
  aanet_eopc:
    strategy:
      type: AANet
      first_epochs: 20
      finetune_epochs: 10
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
      train_epochs: 10
      train_mb_size: 64
  dytox:
    strategy:
      type: DyTox
      first_epochs: 30
      finetune_epochs: 10
      finetune_lr: 0.0001
      warmup_epochs: 1
      repeats: 1
    plugins: []
    model:
      type: DyToxTransformer
      width: 64
      depth: 2
      heads: 4
    optimizer:
      type: AdamW
      lr: 0.001
      weight_decay: 1.0e-06
    criterion:
      type: CrossEntropyLoss
    training:
      eval_mb_size: 256
      train_epochs: 10
      train_mb_size: 64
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
    model:
      type: DyToxTransformer
      width: 64
      depth: 2
      heads: 4
    optimizer:
      type: AdamW
      lr: 0.001
      weight_decay: 1.0e-06
    criterion:
      type: CrossEntropyLoss
    training:
      eval_mb_size: 256
      train_epochs: 10
      train_mb_size: 64
  icarl:
    strategy:
      type: ICaRL
      train_epochs: 15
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
    model:
      type: IcarlNet
      num_classes: 100
      n: 2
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
      train_epochs: 10
      train_mb_size: 64
  icarl_eopc:
    strategy:
      type: ICaRL
      train_epochs: 15
      memory_size: 20
      fixed_memory: false
      buffer_transform:
        type: Compose
        transforms:
        - type: RandomCrop
          size: 32
          padding: 4
        - type: RandomHorizontalFlip
    plugins:
    - type: EOPCPlugin
    model:
      type: IcarlNet
      num_classes: 100
      n: 2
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
      train_epochs: 10
      train_mb_size: 64
seeds:
- 0
