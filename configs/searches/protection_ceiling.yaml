description: Whether other training settings take the protection past its result in permuted_mnist_protection.
cost: about 25 core-minutes; downloads MNIST
notes: |
  All ten tasks, on a tenth of the training data. The other methods had no such search, so the comparison does not use it.

benchmark: {type: PermutedMNIST, n_experiences: 10, train_transform: null, eval_transform: null}
model: {type: MLP, width: 100}
optimizer: {type: SGD, lr: 0.3}
training: {train_epochs: 5, train_mb_size: 128}
threads: 1
seeds: [10]
validation: 0.1

methods:
  constant:
    plugins: [{type: SubspaceProtectionPlugin, samples: 10000}]
    grid:
      - {optimizer.lr: [0.3], plugins.0.strength: [5, 15]}
      - {optimizer.lr: [0.5], plugins.0.strength: [20]}
  decay:
    plugins: [{type: SubspaceProtectionPlugin, samples: 10000}]
    grid:
      optimizer.weight_decay: [0.0003, 0.001]
      plugins.0.strength: [5, 15]
  annealed:
    optimizer: {lr: 0.5}
    scheduler: {type: CosineAnnealingLR, T_max: 5}
    plugins: [{type: SubspaceProtectionPlugin, samples: 10000, strength: 10}]
    grid:
      optimizer.weight_decay: [0, 0.0003, 0.001]
  momentum:
    optimizer: {lr: 0.05, momentum: 0.9}
    scheduler: {type: CosineAnnealingLR, T_max: 5}
    plugins: [{type: SubspaceProtectionPlugin, samples: 10000, strength: 10}]
  adam:
    optimizer: {type: Adam, lr: 0.002}
    scheduler: {type: CosineAnnealingLR, T_max: 5}
    plugins: [{type: SubspaceProtectionPlugin, samples: 10000, strength: 10}]
