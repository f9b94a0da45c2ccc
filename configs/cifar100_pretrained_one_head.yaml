description: A pretrained ResNet-18 on 50 classes of CIFAR-100 with one head, in five steps, fine-tuned and frozen.
cost: about 25 core-minutes; downloads CIFAR-100 and the model; needs the extra [huggingface]
notes: |
  **Shortened:** the images keep their 32 pixels, and each step trains for one epoch. The learning rate is not tuned.
  Two constants of the defaults were chosen on three steps of class order 100, after a first run on order 0.

benchmark:
  type: SplitCIFAR100
  n_experiences: 10
  class_ids_from_zero_from_first_exp: true
  train_transform: [ToTensor]
  eval_transform: [ToTensor]
model: {type: PretrainedVision, name: resnet18.a1_in1k, image_size: 32}
optimizer: {type: SGD, lr: 0.01, momentum: 0.9}
training: {train_epochs: 1, train_mb_size: 64, eval_mb_size: 250}
metrics: []
threads: 1
orders: [0, 1, 2]
shortened: {experiences: 5}
baseline: frozen

methods:
  frozen: {model: {frozen: true}, plugins: [GaussianHeadPlugin]}
  ours: {plugins: [ConsolidationPlugin, GaussianHeadPlugin]}
