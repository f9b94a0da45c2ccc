description: A pretrained MiniLM on 44 of Banking77's intents, in four tasks, frozen, fine-tuned, protected and stepped back along the path.
cost: about 45 core-minutes with bfloat16 hardware; downloads the model; needs the extra [huggingface] and the two CSV files
notes: |
  This is `banking77_pretrained` shortened to a smaller encoder, four tasks, one epoch and one seed. Every method tries two
  learning rates, and the validation data chooses between them. Banking77 is by Casanueva et al. (2020), under CC BY 4.0.

benchmark:
  type: SplitText
  train_file: banking77/train.csv
  test_file: banking77/test.csv
  tokenizer: &model sentence-transformers/all-MiniLM-L6-v2
  max_length: 32
  n_experiences: 4
  return_task_id: true
  fixed_class_order: [49, 53, 5, 33, 65, 62, 51, 38, 61, 45, 27, 64, 17, 36, 8, 48, 6, 39, 70, 16, 34, 67, 58, 69, 9, 19, 60, 46, 4, 43, 21, 30, 35, 50, 22, 66, 20, 59, 13, 44, 55, 28, 73, 57]
model: {type: PretrainedText, name: *model, task_heads: true}
optimizer: {type: AdamW, lr: 3e-4, fused: true}
training: {train_epochs: 1, train_mb_size: 16, eval_mb_size: 64}
bfloat16: true
validation: 0.1
threads: 1
baseline: frozen

methods:
  frozen: {model: {frozen: true}, grid: {optimizer.lr: [0.01, 0.03]}}
  fine_tuned: {grid: &rates {optimizer.lr: [2e-4, 5e-4]}}
  protection: {plugins: [{type: SubspaceProtectionPlugin, strength: 5, samples: 400}], grid: *rates}
  path: {plugins: [{type: CurvaturePathPlugin, samples: 400}], grid: *rates}
