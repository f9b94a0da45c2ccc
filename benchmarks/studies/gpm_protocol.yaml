description: GPM on its authors' own Permuted MNIST protocol.
cost: about 11 core-minutes a seed; downloads MNIST
notes: |
  The full protocol of Saha, Garg and Roy, "Gradient Projection Memory for Continual Learning", with their settings.
  They publish 93.91 ± 0.16.

benchmark: {type: PermutedMNIST, n_experiences: 10}
model: {type: MLP, width: 100, bias: false}
optimizer: {type: SGD, lr: 0.01}
training: {train_epochs: 5, train_mb_size: 10}
threads: 1
seeds: [0, 1, 2]
# They train on 54,000 images.
validation: 0.1

methods:
  gpm:
    plugins: [{type: GPMPlugin, threshold: [0.95, 0.99, 0.99], samples: 300}]
