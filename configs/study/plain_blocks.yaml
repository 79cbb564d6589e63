# Do five FFNs of shazeer2020 keep their order in a larger model?
# It starts at random.
variants: [relu, gelu, silu, reglu, swiglu]
baseline: relu
lrs: [0.01, 0.02, 0.04]
seeds: 6
margin: 0.02
overrides:
  model: {d_model: 64, n_layers: 3, n_heads: 4, context: 32}
  tokenizer.vocab_size: 512
  train: {steps: 750, batch_size: 32, eval_every: 0}
