description: The search for each strategy's learning rate in split_mnist_eopc, on a tenth of the training data.
cost: about a core-minute; downloads MNIST

benchmark: {type: SplitMNIST, n_experiences: 5, fixed_class_order: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]}
model: {type: MLP, width: 100}
optimizer: {type: SGD, lr: 0.1}
training: {train_epochs: 1, train_mb_size: 128}
threads: 1
seeds: [10]
validation: 0.1
rank_by: average_incremental_accuracy

methods:
  replay:
    strategy: {type: Replay, mem_size: 200}
    grid: &rates {optimizer.lr: [0.01, 0.03, 0.1, 0.3]}
  er_ace:
    strategy: {type: ER_ACE, mem_size: 200, batch_size_mem: 128}
    grid: *rates
  der:
    strategy: {type: DER, mem_size: 200}
    grid: *rates
  icarl:
    strategy: {type: ICaRL, memory_size: 200}
    grid: {optimizer.lr: [0.03, 0.1, 0.3, 1.0]}
