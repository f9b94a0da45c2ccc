description: The full ImageNet-100 protocol of the EOPC paper, for PODNet and AANet at 5, 10 and 25 steps.
cost: needs a GPU, and ImageNet at benchmark.root; never run at full size
notes: |
  Wen et al. publish, as incremental accuracy at 5 / 10 / 25 steps: PODNet 76.32 / 73.54 / 63.05,
  with EOPC 77.12 / 74.53 / 68.18; AANet 77.98 / 74.70 / 68.65, with EOPC 78.95 / 74.99 / 70.10. They released
  EOPC's settings for 5 steps only, and those are used throughout.

benchmark: {type: HalfFirstImageNet, root: imagenet, classes: 100, seed: 1993}
model: {type: PODResNet, layout: imagenet}
optimizer: {type: SGD, lr: 0.05, momentum: 0.9, weight_decay: 5.0e-4}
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
    plugins: [{type: EOPCPlugin, recipe: code, radius: 0.001, ensemble_radius: 0.01}]
  aanet:
    strategy: AANet
  aanet_eopc:
    strategy: AANet
    plugins: [{type: EOPCPlugin, recipe: code, switch_point: 0.9, radius: 0, ensemble_radius: 0.01}]
