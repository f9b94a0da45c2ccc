description: Avalanche's replay on the shortened protocol of cifar100_podnet_cpu, for scale.
cost: about 45 core-minutes; downloads CIFAR-100
notes: |
  **Shortened**, and not tuned. The stream, epochs, optimiser and 20 exemplars a class are PODNet's. The network is a
  ResNet of the same depth and width with a linear head, and each batch of new samples is joined by as many from the memory.

benchmark: {type: HalfFirstCIFAR100, steps: 5, seed: 1993}
model: {type: IcarlNet, num_classes: 100, n: 2}
optimizer: {type: SGD, lr: 0.1, momentum: 0.9, weight_decay: 5.0e-4}
training: {train_mb_size: 128}
threads: 1

methods:
  replay:
    plugins:
      - {type: schedule.CosineEpochs, first: 20, later: 10}
      - type: ReplayPlugin
        mem_size: 2000
        storage_policy: {type: ClassBalancedBuffer, max_size: 2000, adaptive_size: false, total_num_classes: 100}
