description: Where the consolidation, the protection and GPM run out of room, on 50 permutations of MNIST.
cost: about 45 core-minutes; downloads MNIST
notes: |
  The settings are those of `permuted_mnist_protection`, and are not tuned for this length.

benchmark: {type: PermutedMNIST, n_experiences: 50, train_transform: null, eval_transform: null}
model: {type: MLP, width: 100}
optimizer: {type: SGD, lr: 0.3}
training: {train_epochs: 5, train_mb_size: 128}
threads: 1

methods:
  consolidation:
    plugins: [ConsolidationPlugin]
  protection:
    plugins: [{type: SubspaceProtectionPlugin, strength: 5}]
  both:
    plugins: [{type: CurvaturePathPlugin, damping: 0.1, weight: 3}, {type: SubspaceProtectionPlugin, strength: 2}]
  gpm:
    plugins: [{type: GPMPlugin, threshold: [0.9, 0.998], samples: 2000}]
