description: CIFAR-100 in ten steps on a frozen ViT-B/16, with four heads that store no sample.
cost: about 8 core-hours for the features, once, and then minutes a run; downloads CIFAR-100 and the model; needs the extra [huggingface]
notes: |
  This is the protocol of RanPAC (McDonnell et al., 2023) without its adapter. As there, the images are resized to 224 pixels and are
  not normalised. Its result files have a final accuracy of 83.4 for the nearest mean and 89.0 for its head.

benchmark:
  type: SplitCIFAR100
  n_experiences: 10
  train_transform: [ToTensor]
  eval_transform: [ToTensor]
model: {type: PretrainedVision, name: vit_base_patch16_224.augreg_in21k, frozen: true, normalize: false}
optimizer: {type: SGD, lr: 0.01}
training: {train_mb_size: 250, eval_mb_size: 50}
metrics: []
orders: [0, 1, 2]
baseline: ranpac

methods:
  nearest_mean: {strategy: NearestMean}
  fecam: {strategy: FeCAM}
  ranpac: {strategy: RanPAC}
  gaussian_head: {plugins: [GaussianHeadPlugin]}
