# Does the best FFN change with the optimiser?
variants: [relu, gelu, relu2, swiglu, none]
across:
  optim: [adamw, muon]
baseline: gelu
lrs: [0.01, 0.02, 0.04]
extend: 4
seeds: 4
margin: 0.02
overrides:
  model: micro
  model.d_model: 48
  tokenizer.vocab_size: 512
  train: {steps: 1200, batch_size: 16, eval_every: 0, eval_tokens: 65536}
