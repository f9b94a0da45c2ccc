description: iCaRL with and without EOPC on a plain CNN and a DenseNet, on 20 classes of CIFAR-100.
cost: about 25 core-minutes; downloads CIFAR-100
notes: |
  **Shortened**, and not tuned. The protocol is that of iCaRL in `cifar100_subset_cpu`, which has the ResNet. iCaRL is
  Avalanche's classic sigmoid variant, not the softmax variant of Wen et al.

benchmark: {type: HalfFirstCIFAR100, classes: 20, steps: 5, seed: 1993}
model: {type: networks.plain_cnn, classes: 100}
optimizer: {type: SGD, lr: 2.0, momentum: 0.9, weight_decay: 5.0e-5}
scheduler: {type: CosineAnnealingLR, T_max: 15}
training: {train_epochs: 15, train_mb_size: 64}
threads: 1
baseline: [cnn, densenet]
rank_by: average_incremental_accuracy
share_first_experience: true

methods:
  cnn: &cnn
    strategy:
      type: ICaRL
      memory_size: 20
      fixed_memory: false
      buffer_transform: {type: Compose, transforms: [{type: RandomCrop, size: 32, padding: 4}, {type: RandomHorizontalFlip}]}
  cnn_eopc: {<<: *cnn, plugins: [EOPCPlugin]}
  densenet: &densenet
    <<: *cnn
    model: {type: networks.densenet, classes: 100}
  densenet_eopc: {<<: *densenet, plugins: [EOPCPlugin]}
