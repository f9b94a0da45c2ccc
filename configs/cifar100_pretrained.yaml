description: A pretrained ResNet-18 on Split CIFAR-100 with task heads, frozen, fine-tuned, protected and stepped back along the path.
cost: hours on a CPU, so use a GPU; downloads CIFAR-100 and the model; needs the extra [huggingface]
notes: |
  This is a starting point, and is not tuned. The model resizes and normalises the images itself.

benchmark:
  type: SplitCIFAR100
  n_experiences: 10
  return_task_id: true
  class_ids_from_zero_in_each_exp: true
  train_transform: [RandomHorizontalFlip, ToTensor]
  eval_transform: [ToTensor]
model: {type: PretrainedVision, name: resnet18.a1_in1k, task_heads: true}
optimizer: {type: SGD, lr: 0.01, momentum: 0.9}
training: {train_epochs: 2, train_mb_size: 32, eval_mb_size: 64}
baseline: frozen

methods:
  frozen: {model: {frozen: true}}
  fine_tuned: {strategy: Naive}
  consolidation: {plugins: [ConsolidationPlugin]}
  protection: {plugins: [SubspaceProtectionPlugin]}
  path: {plugins: [CurvaturePathPlugin]}
