description: A small AANet on CIFAR-100 in 5 steps, alone and with EOPC, on a shortened protocol.
cost: about a core-hour a run, and two with the authors' settings; downloads CIFAR-100
notes: |
  **Shortened** like `cifar100_podnet_cpu`: two blocks a stage in place of five; 20 epochs first and then 10, in place of 160;
  10 epochs of finetune in place of 20. `aanet_code` has the settings that the authors use for AANet. At full length, Wen et al.
  publish an incremental accuracy of 66.53 for AANet and 67.55 with EOPC, from one run each.

benchmark: {type: HalfFirstCIFAR100, steps: 5, seed: 1993}
model: {type: PODResNet, blocks: 2}
optimizer: {type: SGD, lr: 0.1, momentum: 0.9, weight_decay: 5.0e-4}
training: {first_epochs: 20, train_epochs: 10, finetune_epochs: 10, train_mb_size: 128, eval_mb_size: 1000}
metrics: []
threads: 1
seeds: [0, 1]
baseline: aanet
rank_by: average_incremental_accuracy
share_first_experience: true

methods:
  aanet:
    strategy: benchmarks.studies.graphed.GraphedAANet
  aanet_eopc:
    strategy: benchmarks.studies.graphed.GraphedAANet
    plugins: [EOPCPlugin]
  aanet_code:
    strategy: benchmarks.studies.graphed.GraphedAANet
    plugins: [{type: EOPCPlugin, recipe: code, switch_point: 0.9, radius: 0, ensemble_radius: 0.01}]
