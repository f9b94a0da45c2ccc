description: A small DyTox on CIFAR-100 in 5 steps, alone and with EOPC, on a shortened protocol.
cost: about a core-hour a run, and two with the authors' settings; needs timm; downloads CIFAR-100
notes: |
  **Shortened:** two blocks of width 96, where `cifar100_dytox` has five of width 384; 40 epochs first and then 25, where it has 500,
  at half its batch size and four times its learning rate. The images get PODNet's augmentation, without RandAugment or repeats.
  Wen et al. released no settings for DyTox, so `dytox_code` has those that they use for AANet.

benchmark: {type: HalfFirstCIFAR100, steps: 5, seed: 1993}
model: {type: DyToxTransformer, width: 96, depth: 2, heads: 4}
optimizer: {type: AdamW, lr: 1.0e-3, weight_decay: 1.0e-6}
training: {first_epochs: 40, train_epochs: 25, finetune_epochs: 20, finetune_lr: 1.0e-4, repeats: 1, train_mb_size: 128, eval_mb_size: 1000}
metrics: []
threads: 1
seeds: [0, 1]
baseline: dytox
rank_by: average_incremental_accuracy
share_first_experience: true

methods:
  dytox:
    strategy: benchmarks.studies.graphed.GraphedDyTox
  dytox_eopc:
    strategy: benchmarks.studies.graphed.GraphedDyTox
    plugins: [EOPCPlugin]
  dytox_code:
    strategy: benchmarks.studies.graphed.GraphedDyTox
    plugins: [{type: EOPCPlugin, recipe: code, switch_point: 0.9, radius: 0, ensemble_radius: 0.01}]
