description: Banking77's 77 intents in seven steps, on a frozen MiniLM and a frozen BART-base, with heads that store no sample.
cost: about half a core-hour; downloads the models; needs the extra [huggingface] and the two CSV files
notes: |
  Banking77 is by Casanueva et al. (2020) of PolyAI, under CC BY 4.0. Put its `train.csv` and `test.csv` in a folder
  called `banking77`, or override `benchmark.train_file` and `benchmark.test_file`.
  The features are the mean of the last layer's states over a text's tokens. Nothing is tuned.

benchmark:
  type: SplitText
  train_file: banking77/train.csv
  test_file: banking77/test.csv
  tokenizer: &minilm sentence-transformers/all-MiniLM-L6-v2
  max_length: 128
  n_experiences: 7
model: {type: PretrainedText, name: *minilm, frozen: true}
optimizer: {type: SGD, lr: 0.01}
training: {train_mb_size: 250, eval_mb_size: 50}
metrics: []
orders: [0, 1, 2]
grid:
  - {benchmark.tokenizer: [*minilm], model.name: [*minilm]}
  - {benchmark.tokenizer: [&bart facebook/bart-base], model.name: [*bart]}
baseline: ranpac

methods:
  nearest_mean: {strategy: NearestMean}
  ranpac: {strategy: RanPAC}
  gaussian_head: {plugins: [GaussianHeadPlugin]}
