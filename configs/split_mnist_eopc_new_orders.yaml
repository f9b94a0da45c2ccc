description: Replay on Split MNIST with EOPC's default, the line and the curvature path, on three class orders that played no part in its design.
cost: about 6 core-minutes; downloads MNIST
notes: |
  The settings are those of `split_mnist_eopc`, and were not chosen on these orders.
  `fourier` is the default, whose budget pays for no fit here.

benchmark: {type: SplitMNIST, n_experiences: 5}
model: {type: MLP, width: 100}
optimizer: {type: SGD, lr: 0.1}
training: {train_epochs: 1, train_mb_size: 128}
grid: {benchmark.seed: [101, 102, 103]}
threads: 1
seeds: [0, 1]
baseline: replay
share_first_experience: true

methods:
  replay: {strategy: &replay {type: Replay, mem_size: 200}}
  fourier: {strategy: *replay, plugins: [EOPCPlugin]}
  line: {strategy: *replay, plugins: [{type: EOPCPlugin, family: line}]}
  curvature: {strategy: *replay, plugins: [{type: EOPCPlugin, family: curvature}]}
