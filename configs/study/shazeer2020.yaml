# Do the eight FFNs of Shazeer (2020) rank as in his table? With two controls: no nonlinearity, and no FFN.
variants: [relu, gelu, silu, glu, bilinear, reglu, geglu, swiglu, linear, none]
baseline: relu
lrs: [0.005, 0.01, 0.02]
extend: 3
seeds: 5
overrides:
  model: micro
  optim: adamw
  tokenizer.vocab_size: 1024
  train: {steps: 1600, batch_size: 16, eval_every: 0, eval_tokens: 65536}
