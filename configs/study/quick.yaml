# Is SwiGLU better than ReLU and GELU? `linear` is the control, which has no nonlinearity.
# The short context leaves attention little to learn, and so takes most of its luck out of the loss.
variants: [relu, gelu, swiglu, linear]
baseline: gelu
lrs: [0.02, 0.04, 0.08]
seeds: 3
max_seeds: 20
margin: 0.02
overrides:
  model: {d_model: 64, n_layers: 1, n_heads: 4, context: 8}
  arch.local_mixing: true
  tokenizer.vocab_size: 512
  train: {steps: 150, batch_size: 128, eval_every: 0}
