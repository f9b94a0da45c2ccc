description: The shortened protocol of cifar100_podnet_cpu in 25 steps, with EOPC on three families of path.
cost: about three core-hours; downloads CIFAR-100
notes: |
  **Shortened** as `cifar100_podnet_cpu` is, with the same settings. At full length Wen et al. publish an incremental
  accuracy of 59.85, and 62.36 with EOPC. Their comparison of the families has 59.45 for PODNet, 62.00 for the Fourier
  path, 57.59 for the Bezier curve and 56.63 for the line.

benchmark: {type: HalfFirstCIFAR100, steps: 25, seed: 1993}
model: {type: PODResNet, blocks: 2}
optimizer: {type: SGD, lr: 0.1, momentum: 0.9, weight_decay: 5.0e-4}
training: {first_epochs: 20, train_epochs: 10, finetune_epochs: 10, train_mb_size: 128}
threads: 1
baseline: podnet
rank_by: average_incremental_accuracy
share_first_experience: true

methods:
  podnet: {strategy: PODNet}
  podnet_eopc: {strategy: PODNet, plugins: [EOPCPlugin]}
  podnet_bezier: {strategy: PODNet, plugins: [{type: EOPCPlugin, family: bezier}]}
  podnet_line: {strategy: PODNet, plugins: [{type: EOPCPlugin, family: line}]}
