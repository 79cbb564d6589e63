# Does the best FFN change with the optimiser?
variants: [relu, gelu, relu2, swiglu, linear]
across:
  optim: [adamw, muon]
baseline: gelu
lrs: [0.015, 0.03, 0.06]
seeds: 4
max_seeds: 13
margin: 0.02
overrides:
  model: {d_model: 64, n_layers: 1, n_heads: 4, context: 32}
  tokenizer.vocab_size: 512
  train: {steps: 250, batch_size: 32, eval_every: 0}
