description: Six methods on scikit-learn's digits, in five experiences of two classes, with the Hessian's spectrum.
cost: under a minute; no download

benchmark: {type: SplitDigits, n_experiences: 5}
model: {type: MLP, input_size: 64, width: 64}
optimizer: {type: SGD, lr: 0.02}
training: {train_epochs: 20, train_mb_size: 32}
threads: 1
seeds: [0]
baseline: replay

methods:
  consolidation:
    plugins: [ConsolidationPlugin, GaussianHeadPlugin]
  naive:
    strategy: Naive
    plugins:
      - &spectrum {type: HessianSpectrumPlugin, k: 3, every: 30}
  bulk:
    strategy: Naive
    plugins:
      - {type: SubspaceProjectionPlugin, subspace: bulk, k: 3}
      - *spectrum
  dominant:
    strategy: Naive
    plugins:
      - {type: SubspaceProjectionPlugin, subspace: dominant, k: 3}
      - *spectrum
  replay:
    strategy: {type: Replay, mem_size: 50}
    plugins: [*spectrum]
  replay_eopc:
    strategy: {type: Replay, mem_size: 50}
    plugins: [EOPCPlugin, *spectrum]
