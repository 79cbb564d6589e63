# Do the verdicts of quick hold with 100 times the compute?
# The model is a plain GPT that starts at random.
variants: [relu, gelu, swiglu, linear]
baseline: gelu
lrs: [0.005, 0.01, 0.02]
seeds: 7
margin: 0.02
overrides:
  model: {d_model: 128, n_layers: 3, n_heads: 4, context: 32}
  tokenizer.vocab_size: 512
  train: {steps: 1400, batch_size: 32, eval_every: 0}
