description: The search for Replay's learning rate in split_cifar10_eopc, on a tenth of the training data.
cost: about 5 core-minutes; downloads CIFAR-10

benchmark: {type: SplitCIFAR10, n_experiences: 5, fixed_class_order: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]}
model: {type: CNN, width: 32}
optimizer: {type: SGD, lr: 0.01, momentum: 0.9}
training: {train_epochs: 3, train_mb_size: 64}
threads: 1
seeds: [10]
validation: 0.1

methods:
  replay:
    strategy: {type: Replay, mem_size: 200}
    grid: {optimizer.lr: [0.001, 0.003, 0.01]}
