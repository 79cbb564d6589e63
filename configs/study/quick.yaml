# Is SwiGLU better than ReLU and GELU? `linear` is the control, which has no nonlinearity.
variants: [relu, gelu, swiglu, linear]
baseline: gelu
lrs: [0.015, 0.03, 0.06]
seeds: 3
max_seeds: 16
margin: 0.02
overrides:
  model: {d_model: 64, n_layers: 1, n_heads: 4, context: 32}
  arch.local_mixing: true
  tokenizer.vocab_size: 512
  train: {steps: 250, batch_size: 32, eval_every: 0}
