description: Avalanche's iCaRL at full length on the EOPC paper's CIFAR-100 protocol, at 5, 10 and 25 steps.
cost: needs a GPU; downloads CIFAR-100
notes: |
  Avalanche's iCaRL is the classic one, with sigmoid outputs, and not the softmax variant of Wen et al. They released
  no settings for iCaRL with EOPC.

benchmark: {type: HalfFirstCIFAR100, seed: 1993, augmentation: plain}
model: {type: IcarlNet, num_classes: 100}
optimizer: {type: SGD, lr: 2.0, momentum: 0.9, weight_decay: 5.0e-5}
scheduler: {type: MultiStepLR, milestones: [49, 63], gamma: 0.2}
training: {train_epochs: 70, train_mb_size: 128}
grid: {benchmark.steps: [5, 10, 25]}
baseline: icarl
share_first_experience: true

methods:
  icarl:
    strategy: &icarl
      type: ICaRL
      memory_size: 20
      fixed_memory: false
      buffer_transform: {type: Compose, transforms: [{type: RandomCrop, size: 32, padding: 4}, {type: RandomHorizontalFlip}]}
  icarl_eopc:
    strategy: *icarl
    plugins: [EOPCPlugin]
