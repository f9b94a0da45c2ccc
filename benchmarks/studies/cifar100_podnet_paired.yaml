description: PODNet on CIFAR-100 in 5 steps at full length, alone and with EOPC, from one first experience.
cost: about 7 core-hours a method, or under 12 minutes on an NVIDIA H200; downloads CIFAR-100
notes: |
  This is the protocol of `cifar100_podnet_full`, unshortened, from stored first weights. On a GPU the passes are replayed as CUDA graphs.
  Wen et al. publish an incremental accuracy of 65.47 for PODNet and 66.68 with EOPC, from one run each.

benchmark: {type: HalfFirstCIFAR100, steps: 5, seed: 1993}
model: PODResNet
optimizer: {type: SGD, lr: 0.1, momentum: 0.9, weight_decay: 5.0e-4}
training:
  train_epochs: 160
  train_mb_size: 128
  eval_mb_size: 1000
  finetune_epochs: 20
  fused: true
  first_weights: reports/cifar100_podnet_code/first-weights.pt
metrics: []
threads: 1
seeds: [0]
baseline: podnet
rank_by: average_incremental_accuracy

methods:
  podnet:
    strategy: benchmarks.studies.graphed.GraphedPODNet
  podnet_eopc:
    strategy: benchmarks.studies.graphed.GraphedPODNet
    plugins: [EOPCPlugin]
