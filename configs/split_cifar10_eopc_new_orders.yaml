description: Replay on Split CIFAR-10 with EOPC's Fourier path, the line and the curvature path, on three class orders that played no part in its design.
cost: about 35 core-minutes; downloads CIFAR-10
notes: |
  The settings are those of `split_cifar10_eopc`, and were not chosen on these orders.
  `fourier` is EOPC's default.

benchmark: {type: SplitCIFAR10, n_experiences: 5}
model: {type: CNN, width: 32}
optimizer: {type: SGD, lr: 0.003, momentum: 0.9}
training: {train_epochs: 3, train_mb_size: 64}
grid: {benchmark.seed: [101, 102, 103]}
threads: 1
seeds: [0]
baseline: replay
share_first_experience: true

methods:
  replay: {strategy: &replay {type: Replay, mem_size: 200}}
  fourier: {strategy: *replay, plugins: [EOPCPlugin]}
  line: {strategy: *replay, plugins: [{type: EOPCPlugin, family: line}]}
  curvature: {strategy: *replay, plugins: [{type: EOPCPlugin, family: curvature}]}
