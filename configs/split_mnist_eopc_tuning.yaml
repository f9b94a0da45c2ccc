description: The search behind split_mnist_eopc and EOPC's defaults, ranked on a tenth of the training data.
cost: about 5 core-minutes; downloads MNIST

benchmark: {type: SplitMNIST, n_experiences: 5, fixed_class_order: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]}
model: {type: MLP, width: 100}
optimizer: {type: SGD, lr: 0.1}
training: {train_epochs: 1, train_mb_size: 128}
threads: 1
seeds: [10, 11]
validation: 0.1
rank_by: average_incremental_accuracy
baseline: replay
share_first_experience: true

methods:
  replay:
    strategy: &replay {type: Replay, mem_size: 200}
    grid:
      optimizer.lr: [0.003, 0.01, 0.03, 0.1, 0.3]
      training.train_epochs: [1, 3]
  replay_eopc:
    strategy: *replay
    plugins: [EOPCPlugin]
    grid:
      plugins.0.head_start: [previous, trained, kaiming]
      plugins.0.switch_point: [0.6, 0.75, 0.9]
