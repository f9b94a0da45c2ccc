description: CLINC150's 150 intents in ten steps, on a frozen MiniLM and a frozen BART-base, with heads that store no sample.
cost: about half a core-hour; downloads the models; needs the extra [huggingface] and the two CSV files
notes: |
  CLINC150 is by Larson et al. (2019), under CC BY 3.0. Save the parts `train` and `test` of its `data_full.json` as
  `train.csv` and `test.csv`, with the columns `text` and `category`, in a folder called `clinc150`, or override `benchmark.train_file` and `benchmark.test_file`.
  The features are the mean of the last layer's states over a text's tokens. Nothing is tuned.

benchmark:
  type: SplitText
  train_file: clinc150/train.csv
  test_file: clinc150/test.csv
  tokenizer: &minilm sentence-transformers/all-MiniLM-L6-v2
  max_length: 48
  n_experiences: 10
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
