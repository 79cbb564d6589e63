# Which FFN spikes or diverges first as the LR rises? Each LR is a cell, and all are far above the best one.
variants: [gelu, relu, relu2, swiglu]
across:
  optim.lr: [0.3, 0.6, 1.2]
seeds: 4
overrides:
  model: {d_model: 64, n_layers: 2, n_heads: 4, context: 32}
  optim: adamw
  optim.clip: 0  # clipping would hide what is being looked for
  tokenizer.vocab_size: 512
  train: {steps: 300, batch_size: 32, eval_every: 0}
