description: A pretrained DistilBERT on Banking77's questions, in seven tasks of eleven intents with a head each.
cost: hours on a CPU, so use a GPU; downloads the model; needs the extra [huggingface] and the two CSV files
notes: |
  This is a starting point, and is not tuned. Banking77 is by Casanueva et al. (2020) of PolyAI, under CC BY 4.0. Put its
  `train.csv` and `test.csv` in a folder called `banking77`, or override `benchmark.train_file` and `benchmark.test_file`.

benchmark:
  type: SplitText
  train_file: banking77/train.csv
  test_file: banking77/test.csv
  tokenizer: &model distilbert/distilbert-base-uncased
  max_length: 128
  n_experiences: 7
  return_task_id: true
model: {type: PretrainedText, name: *model, task_heads: true}
optimizer: {type: AdamW, lr: 1e-4}
training: {train_epochs: 3, train_mb_size: 32, eval_mb_size: 64}
baseline: frozen

methods:
  frozen: {model: {frozen: true}, optimizer: {lr: 0.01}}
  fine_tuned: {strategy: Naive}
  consolidation: {plugins: [ConsolidationPlugin]}
  protection: {plugins: [SubspaceProtectionPlugin]}
  path: {plugins: [CurvaturePathPlugin]}
