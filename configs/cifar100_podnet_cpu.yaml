description: A shortened CIFAR-100 protocol for PODNet with and without EOPC, in 5 steps.
cost: one to two core-hours a seed; downloads CIFAR-100
notes: |
  **Shortened:** two blocks a stage where `cifar100_podnet` has five; 20 epochs first and then 10, where it has 160;
  10 epochs of finetune, where it has 20. At full length Wen et al. publish an incremental accuracy of 65.47, and
  66.68 with EOPC.

benchmark: {type: HalfFirstCIFAR100, steps: 5, seed: 1993}
model: {type: PODResNet, blocks: 2}
optimizer: {type: SGD, lr: 0.1, momentum: 0.9, weight_decay: 5.0e-4}
training: {first_epochs: 20, train_epochs: 10, finetune_epochs: 10, train_mb_size: 128}
threads: 1
seeds: [0, 1, 2]
baseline: podnet
rank_by: average_incremental_accuracy
share_first_experience: true

methods:
  podnet:
    strategy: PODNet
  podnet_eopc:
    strategy: PODNet
    plugins: [EOPCPlugin]
  podnet_line:
    strategy: PODNet
    plugins: [{type: EOPCPlugin, family: line}]
  podnet_eopc_gaussian:
    strategy: PODNet
    plugins: [EOPCPlugin, GaussianHeadPlugin]
