description: Banking77's 77 intents on one head of MiniLM, in seven steps, fine-tuned and frozen.
cost: about 30 core-minutes; downloads the model; needs the extra [huggingface] and the two CSV files
notes: |
  **Shortened:** one epoch on 30 % of the training texts, and one class order.
  Banking77 is by Casanueva et al. (2020) of PolyAI, under CC BY 4.0. Put its `train.csv` and `test.csv` in a folder
  called `banking77`, or override `benchmark.train_file` and `benchmark.test_file`.

benchmark:
  type: SplitText
  train_file: banking77/train.csv
  test_file: banking77/test.csv
  tokenizer: &model sentence-transformers/all-MiniLM-L6-v2
  max_length: 32
  n_experiences: 7
model: {type: PretrainedText, name: *model}
optimizer: {type: AdamW, lr: 2e-4, fused: true}
training: {train_epochs: 1, train_mb_size: 16, eval_mb_size: 64}
bfloat16: true
threads: 1
orders: [0]
shortened: {share: 0.3}
search: {seeds: [100], orders: [100], experiences: 3, share: 0.3, validation: 0.2}
baseline: frozen

methods:
  frozen: {model: {frozen: true}, plugins: [GaussianHeadPlugin]}
  ours: {plugins: [ConsolidationPlugin, GaussianHeadPlugin], grid: {optimizer.lr: [5e-5, 2e-4]}}
  nearest_mean: {model: {frozen: true}, strategy: NearestMean}
