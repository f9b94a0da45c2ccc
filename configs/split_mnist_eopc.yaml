description: Replay with and without EOPC on class-incremental Split MNIST, from a shared first experience.
cost: about a minute; downloads MNIST
notes: |
  EOPC runs with its defaults, which were chosen on validation data by `split_mnist_eopc_tuning`, as were the
  learning rate and the number of epochs, for Replay alone.

benchmark: {type: SplitMNIST, n_experiences: 5, fixed_class_order: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]}
model: {type: MLP, width: 100}
optimizer: {type: SGD, lr: 0.1}
training: {train_epochs: 1, train_mb_size: 128}
threads: 1
seeds: [0, 1, 2]
baseline: replay
share_first_experience: true

methods:
  replay:
    strategy: &replay {type: Replay, mem_size: 200}
  replay_eopc:
    strategy: *replay
    plugins: [EOPCPlugin]
