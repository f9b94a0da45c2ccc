description: AANet on CIFAR-100 in 5 steps at full length, alone and with EOPC, from one first experience.
cost: needs a GPU; downloads CIFAR-100
notes: |
  This has not been run. It is the protocol of `cifar100_podnet`, unshortened, from stored first weights. On a GPU the passes are replayed as CUDA graphs.
  `aanet_code` has the settings that the authors use for AANet. Wen et al. publish an incremental accuracy of 66.53 for AANet
  and 67.55 with EOPC, from one run each.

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
baseline: aanet
rank_by: average_incremental_accuracy

methods:
  aanet:
    strategy: benchmarks.studies.graphed.GraphedAANet
  aanet_eopc:
    strategy: benchmarks.studies.graphed.GraphedAANet
    plugins: [EOPCPlugin]
  aanet_code:
    strategy: benchmarks.studies.graphed.GraphedAANet
    plugins: [{type: EOPCPlugin, recipe: code, switch_point: 0.9, radius: 0, ensemble_radius: 0.01}]
