description: The full CIFAR-100 protocol of the EOPC paper, for PODNet and AANet at 5, 10 and 25 steps.
cost: needs a GPU; downloads CIFAR-100
notes: |
  Wen et al. publish, as incremental accuracy at 5 / 10 / 25 steps from one run each: PODNet 65.47 / 63.13 / 59.85,
  with EOPC 66.68 / 64.94 / 62.36; AANet 66.53 / 64.63 / 61.05, with EOPC 67.55 / 65.54 / 61.82. They released
  EOPC's settings for 5 steps only, and those are used throughout.

benchmark: {type: HalfFirstCIFAR100, seed: 1993}
model: PODResNet
optimizer: {type: SGD, lr: 0.1, momentum: 0.9, weight_decay: 5.0e-4}
training: {train_epochs: 160, train_mb_size: 128, finetune_epochs: 20}
grid: {benchmark.steps: [5, 10, 25]}
baseline: [podnet, aanet]
share_first_experience: true

methods:
  podnet:
    strategy: PODNet
  podnet_eopc:
    strategy: PODNet
    plugins: [{type: EOPCPlugin, recipe: code}]
  aanet:
    strategy: AANet
  aanet_eopc:
    strategy: AANet
    plugins: [{type: EOPCPlugin, recipe: code, switch_point: 0.9, radius: 0, ensemble_radius: 0.01}]
