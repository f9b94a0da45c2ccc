benchmark:
  type: SplitDigits
  n_experiences: 3
  first_experience_classes: 6
  seed: 0
model:
  type: MLP
  input_size: 64
  width: 8
optimizer:
  type: Adam
  lr: 0.01
criterion:
  type: CrossEntropyLoss
training:
  eval_mb_size: 256
  train_mb_size: 32
metrics:
- type: MaxForgetting
- type: AverageIncrementalAccuracy
validation: 0.1
device: cpu
threads: 1
bfloat16: false
compile: false
methods:
  ours:
    strategy:
      type: Replay
      mem_size: 40
    plugins:
    - type: SubspaceProjectionPlugin
      subspace: bulk
      k: 2
    - type: HessianSpectrumPlugin
      k: 2
      every: 20
    - type: EOPCPlugin
      epochs: 2
      radius: 0.1
seeds:
- 1
