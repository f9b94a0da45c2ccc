description: The EOPC paper's headline, PODNet with and without EOPC on CIFAR-100 in 5 steps, at 100 epochs.
cost: about 30 core-hours; downloads CIFAR-100
notes: |
  **Shortened** to 100 epochs an experience, where `cifar100_podnet` has 160. The network and all else are the published
  protocol's. It is one seed, and EOPC has this package's defaults. At full length Wen et al. publish an incremental
  accuracy of 65.47 for PODNet and 66.68 with EOPC, from one run each.

benchmark: {type: HalfFirstCIFAR100, steps: 5, seed: 1993}
model: PODResNet
optimizer: {type: SGD, lr: 0.1, momentum: 0.9, weight_decay: 5.0e-4}
training: {train_epochs: 100, train_mb_size: 128, finetune_epochs: 20}
threads: 1
seeds: [0]
baseline: podnet
rank_by: average_incremental_accuracy
share_first_experience: true

methods:
  podnet:
    strategy: PODNet
  podnet_eopc:
    strategy: PODNet
    plugins: [EOPCPlugin]
