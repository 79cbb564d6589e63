# Is SwiGLU better than ReLU and GELU? Start with this one.
# `linear` is the control, which has no nonlinearity.
# The local start and the short context leave attention little to learn, and so take most of its luck out of the loss.
variants: [relu, gelu, swiglu, linear]
baseline: gelu
lrs: [0.025, 0.05, 0.1]
tune: {ffn.gain: [0.4, 1, 2.5, 6.25]}
seeds: 4
max_seeds: 14
margin: 0.02
overrides:
  model: {d_model: 64, n_layers: 1, n_heads: 4, context: 8}
  arch.init: local
  tokenizer.vocab_size: 512
  optim.beta1: 0.7  # so short a run does better with a short memory
  train: {steps: 110, batch_size: 128, eval_every: 0}
