description: Four replay strategies on class-incremental Split MNIST, alone, with EOPC, and with EOPC on a straight line.
cost: about 3 core-minutes; downloads MNIST
notes: |
  EOPC runs with its defaults. The `_line` methods fit no path. One epoch leaves the default no budget for a fit either.
  `split_mnist_eopc_tuning` chose the learning rate for each strategy alone, on validation data.
  `der_eopc`'s time includes its pictures.

benchmark: {type: SplitMNIST, n_experiences: 5, fixed_class_order: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]}
model: {type: MLP, width: 100}
optimizer: {type: SGD, lr: 0.1}
training: {train_epochs: 1, train_mb_size: 128}
threads: 1
seeds: [0, 1, 2]
baseline: [replay, er_ace, der, icarl]
share_first_experience: true

methods:
  replay: {strategy: &replay {type: Replay, mem_size: 200}}
  replay_eopc: {strategy: *replay, plugins: [EOPCPlugin]}
  replay_line: {strategy: *replay, plugins: &line [{type: EOPCPlugin, family: line}]}
  er_ace: {strategy: &er_ace {type: ER_ACE, mem_size: 200, batch_size_mem: 128}}
  er_ace_eopc: {strategy: *er_ace, plugins: [EOPCPlugin]}
  er_ace_line: {strategy: *er_ace, plugins: *line}
  der: {strategy: &der {type: DER, mem_size: 200}}
  der_eopc: {strategy: *der, plugins: [{type: EOPCPlugin, plot_path: true, plot_plane: true}]}
  der_line: {strategy: *der, plugins: *line}
  icarl: {strategy: &icarl {type: ICaRL, memory_size: 200}}
  icarl_eopc: {strategy: *icarl, plugins: [EOPCPlugin]}
  icarl_line: {strategy: *icarl, plugins: *line}
