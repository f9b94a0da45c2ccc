description: Avalanche's usual replay baselines on class-incremental Split MNIST, each with 200 stored samples.
cost: about 2 core-minutes a seed; downloads MNIST; gem needs the extra [gem]
notes: |
  This is a starting point. The methods share one learning rate and otherwise have Avalanche's defaults, so none is tuned.

benchmark: {type: SplitMNIST, n_experiences: 5, fixed_class_order: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]}
model: {type: MLP, width: 100}
optimizer: {type: SGD, lr: 0.1}
training: {train_epochs: 1, train_mb_size: 128}
threads: 1
baseline: replay

methods:
  naive: {strategy: Naive}
  replay: {strategy: {type: Replay, mem_size: 200}}
  er_ace: {strategy: {type: ER_ACE, mem_size: 200, batch_size_mem: 128}}
  der: {strategy: {type: DER, mem_size: 200}}
  mir: {strategy: {type: MIR, mem_size: 200, subsample: 128, batch_size_mem: 64}}
  gdumb: {strategy: {type: GDumb, mem_size: 200, train_epochs: 100}}
  icarl: {strategy: {type: ICaRL, memory_size: 200}}
  bic: {strategy: {type: BiC, mem_size: 200}}
  scr: {strategy: {type: SCR, mem_size: 200}}
  agem: {strategy: {type: AGEM, patterns_per_exp: 40, sample_size: 128}}
  gem: {strategy: {type: GEM, patterns_per_exp: 40}}
