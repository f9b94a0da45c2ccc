description: DyTox at full length on the EOPC paper's CIFAR-100 protocol, at 5, 10 and 25 steps.
cost: needs a GPU and timm; downloads CIFAR-100
notes: |
  The training settings are those of Douillard et al., who have no result with half the classes first. Wen et al.
  released no settings for DyTox with EOPC, so the switch point is an untuned guess.

benchmark: {type: HalfFirstCIFAR100, seed: 1993, augmentation: dytox}
model: DyToxTransformer
optimizer: {type: AdamW, lr: 2.5e-4, weight_decay: 1.0e-6}
training: {train_epochs: 500, train_mb_size: 256, finetune_epochs: 20, mixed_precision: false, num_workers: 8}
grid: {benchmark.steps: [5, 10, 25]}
baseline: dytox
share_first_experience: true

methods:
  dytox:
    strategy: DyTox
  dytox_eopc:
    strategy: DyTox
    plugins: [{type: EOPCPlugin, switch_point: 0.9}]
