description: The full ImageNet-1K protocol of the EOPC paper, for PODNet and AANet at 5, 10 and 25 steps.
cost: needs a GPU, and ImageNet at benchmark.root; never run at full size
notes: |
  Wen et al. publish, as incremental accuracy at 5 / 10 / 25 steps: PODNet 68.33 / 65.35 / 58.62,
  with EOPC 69.72 / 67.57 / 62.35; AANet 68.87 / 65.65 / 60.07, with EOPC 69.47 / 67.35 / 62.20. They released
  EOPC's settings for 5 steps only, and those are used throughout.

benchmark: {type: HalfFirstImageNet, root: imagenet, classes: 1000, seed: 1993}
model: {type: PODResNet, layout: imagenet}
optimizer: {type: SGD, lr: 0.05, momentum: 0.9, weight_decay: 1.0e-4}
training:
  train_epochs: 90
  train_mb_size: 64
  finetune_epochs: 20
  finetune_lr: 0.01
  flat_weight: 10
  spatial_weight: 8
  num_workers: 8
grid: {benchmark.steps: [5, 10, 25]}
baseline: [podnet, aanet]
share_first_experience: true

methods:
  podnet:
    strategy: PODNet
  podnet_eopc:
    strategy: PODNet
    plugins: [{type: EOPCPlugin, recipe: code, switch_point: 0.85, radius: 0, ensemble_radius: 0.01}]
  aanet:
    strategy: AANet
  aanet_eopc:
    strategy: AANet
    plugins: [{type: EOPCPlugin, recipe: code, switch_point: 0.9, radius: 0, ensemble_radius: 0.01}]
