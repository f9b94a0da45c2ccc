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
share_first_experience: true
methods:
  replay:
    strategy:
      type: Replay
      mem_size: 8
