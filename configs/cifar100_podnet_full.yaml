description: The EOPC paper's headline at full length, PODNet with and without EOPC on CIFAR-100 in 5 steps.
cost: about 700 times one epoch of the first experience, 10 to 45 core-hours; downloads CIFAR-100
notes: |
  This is the published protocol, unshortened. It is one seed, and EOPC has this package's defaults. Wen et al. publish
  an incremental accuracy of 65.47 for PODNet and 66.68 with EOPC, from one run each.

benchmark: {type: HalfFirstCIFAR100, steps: 5, seed: 1993}
model: PODResNet
optimizer: {type: SGD, lr: 0.1, momentum: 0.9, weight_decay: 5.0e-4}
training: {train_epochs: 160, train_mb_size: 128, finetune_epochs: 20}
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
