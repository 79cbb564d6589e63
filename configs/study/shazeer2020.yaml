# Do the eight FFNs of Shazeer (2020) rank as in his table? With two controls: no nonlinearity, and no FFN.
variants: [relu, gelu, silu, glu, bilinear, reglu, geglu, swiglu, linear, none]
baseline: relu
lrs: [0.005, 0.01, 0.02]
extend: 3
seeds: 3
max_seeds: 7
margin: 0.02
overrides:
  model: micro
  model.d_model: 48
  optim: adamw
  tokenizer.vocab_size: 512
  train: {steps: 1200, batch_size: 16, eval_every: 0, eval_tokens: 65536}
