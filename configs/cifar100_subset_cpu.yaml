description: AANet, iCaRL and a small DyTox on 20 classes of CIFAR-100, with and without EOPC.
cost: about 50 core-minutes; needs timm; downloads CIFAR-100
notes: |
  **Shortened:** ten classes first and then five steps of two, with small networks and few epochs, so the figures cannot
  be set beside published ones. iCaRL is Avalanche's classic sigmoid variant, not the softmax variant of Wen et al.
  Nothing is tuned for this subset.

benchmark: {type: HalfFirstCIFAR100, classes: 20, steps: 5, seed: 1993}
model: {type: PODResNet, blocks: 2}
optimizer: {type: SGD, lr: 0.1, momentum: 0.9, weight_decay: 5.0e-4}
training: {train_epochs: 10, train_mb_size: 64}
threads: 1
baseline: [aanet, icarl, dytox]
rank_by: average_incremental_accuracy
share_first_experience: true

methods:
  aanet: &aanet
    strategy: {type: AANet, first_epochs: 20, finetune_epochs: 10}
  aanet_eopc: {<<: *aanet, plugins: [EOPCPlugin]}
  icarl: &icarl
    model: {type: IcarlNet, num_classes: 100, n: 2}
    optimizer: {lr: 2.0, weight_decay: 5.0e-5}
    scheduler: {type: CosineAnnealingLR, T_max: 15}
    strategy:
      type: ICaRL
      train_epochs: 15
      memory_size: 20
      fixed_memory: false
      buffer_transform: {type: Compose, transforms: [{type: RandomCrop, size: 32, padding: 4}, {type: RandomHorizontalFlip}]}
  icarl_eopc: {<<: *icarl, plugins: [EOPCPlugin]}
  dytox: &dytox
    model: {type: DyToxTransformer, width: 64, depth: 2, heads: 4}
    optimizer: {type: AdamW, lr: 1.0e-3, weight_decay: 1.0e-6}
    strategy: {type: DyTox, first_epochs: 30, finetune_epochs: 10, finetune_lr: 1.0e-4, warmup_epochs: 1, repeats: 1}
  dytox_eopc: {<<: *dytox, plugins: [EOPCPlugin]}
