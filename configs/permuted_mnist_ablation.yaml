description: Bulk SGD on Permuted MNIST, varying one of width, batch size and learning rate at a time.
cost: about 20 core-minutes; downloads MNIST
notes: |
  **Shortened:** one seed and the first three of `permuted_mnist`'s ten tasks. Width 100 is that protocol's setting.
  Larger batches get more epochs, for the same number of steps.

benchmark: {type: PermutedMNIST, n_experiences: 3, train_transform: null, eval_transform: null}
model: {type: MLP, width: 100}
optimizer: {type: SGD, lr: 0.01}
training: {train_epochs: 5, train_mb_size: 128}
threads: 1

methods:
  bulk:
    plugins:
      - {type: SubspaceProjectionPlugin, subspace: bulk, k: 10}
      - {type: HessianSpectrumPlugin, k: 10, every: 235, tolerance: 0.05}
    grid:
      - {model.width: [100, 50, 200]}
      - {training.train_mb_size: 256, training.train_epochs: 10}
      - {training.train_mb_size: 512, training.train_epochs: 20}
      - {optimizer.lr: [0.001, 0.1]}
