# Is SwiGLU better than ReLU and GELU? `linear` is the control, which has no nonlinearity.
variants: [relu, gelu, swiglu, linear]
baseline: gelu
lrs: [0.02, 0.04, 0.08]
seeds: 3
max_seeds: 12
margin: 0.02
overrides:
  model: {d_model: 32, n_layers: 1, n_heads: 2, context: 32}
  arch.local_mixing: true
  tokenizer.vocab_size: 512
  train: {steps: 400, batch_size: 32, eval_every: 0}
