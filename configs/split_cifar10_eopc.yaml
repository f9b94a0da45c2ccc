description: Replay with a small CNN on class-incremental Split CIFAR-10, alone, with EOPC, and with EOPC on a straight line.
cost: about 15 core-minutes; downloads CIFAR-10
notes: |
  The learning rate is the best of `split_cifar10_eopc_tuning` in final accuracy, without EOPC.
  EOPC runs with its defaults. `replay_line` chooses its stop in the same way, but fits no path.

benchmark: {type: SplitCIFAR10, n_experiences: 5, fixed_class_order: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]}
model: {type: CNN, width: 32}
optimizer: {type: SGD, lr: 0.003, momentum: 0.9}
training: {train_epochs: 3, train_mb_size: 64}
threads: 1
seeds: [0, 1, 2]
baseline: replay
share_first_experience: true

methods:
  replay: {strategy: &replay {type: Replay, mem_size: 200}}
  replay_eopc: {strategy: *replay, plugins: [EOPCPlugin]}
  replay_line: {strategy: *replay, plugins: [{type: EOPCPlugin, family: line}]}
