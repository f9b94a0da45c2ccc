benchmark: tests.experiments.tiny_images.stream
model: tests.experiments.tiny_images.network
optimizer: {type: SGD, lr: 0.05}
training: {train_mb_size: 8, train_epochs: 2}
validation: 0.25
threads: 1
device: cpu
methods:
  both:
    plugins: [ConsolidationPlugin, GaussianHeadPlugin]
    early_stopping: {patience: 5}
  frozen:
    strategy: FeCAM
  podnet:
    model: {type: PODResNet, blocks: 2, width: 2, proxies: 2}
    strategy: {type: PODNet, finetune_epochs: 1, exemplars_per_class: 2, mixed_precision: false}
    plugins: [ConsolidationPlugin, GaussianHeadPlugin]
