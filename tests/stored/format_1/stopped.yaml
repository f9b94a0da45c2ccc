benchmark: tests.experiments.tiny_images.stream
model: tests.experiments.tiny_images.network
optimizer:
  type: SGD
  lr: 0.05
training:
  train_mb_size: 8
  train_epochs: 2
threads: 1
device: cpu
methods:
  both:
    plugins:
    - CurvaturePathPlugin
    - SubspaceProtectionPlugin
  eopc:
    strategy:
      type: Replay
      mem_size: 8
    plugins:
    - EOPCPlugin
  podnet:
    model:
      type: PODResNet
      blocks: 2
      width: 2
      proxies: 2
    strategy:
      type: PODNet
      finetune_epochs: 1
      exemplars_per_class: 2
      mixed_precision: false
    plugins:
    - type: EOPCPlugin
      switch_point: 0.75
      head_start: trained
