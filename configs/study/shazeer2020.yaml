# Do the eight FFNs of Shazeer (2020) rank as in his table?
# It has two controls: no nonlinearity, and no FFN.
variants: [relu, gelu, silu, glu, bilinear, reglu, geglu, swiglu, linear, none]
baseline: relu
lrs: [0.015, 0.03, 0.06]
seeds: 4
max_seeds: 20
margin: 0.02
scores: [int8, sparsity]
overrides:
  model: {d_model: 64, n_layers: 1, n_heads: 4, context: 32}
  arch.init: local
  tokenizer.vocab_size: 512
  train: {steps: 250, batch_size: 32, eval_every: 0}
