description: The published protocol for new classes with no stored sample, with ResNet-18 on CIFAR-100 in ten steps.
cost: needs a GPU; downloads CIFAR-100
notes: |
  This has not been run at its full size. The best published final accuracies are 50 to 58.

benchmark: {type: SplitCIFAR100, n_experiences: 10, class_ids_from_zero_from_first_exp: true}
model: {type: SlimResNet18, nclasses: 100, nf: 64}
optimizer: {type: SGD, lr: 0.1, momentum: 0.9, weight_decay: 5.0e-4}
scheduler: {type: CosineAnnealingLR, T_max: 100}
training: {train_epochs: 100, train_mb_size: 128}
orders: [0, 1, 2]
baseline: fecam

methods:
  ours: {plugins: [ConsolidationPlugin, GaussianHeadPlugin]}
  fecam: {strategy: FeCAM}
