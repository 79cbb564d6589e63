# How near does the recipe of study=quick come to the public tables of FFNs?
# Only the variants and the checks differ from that study. The tables' authors used gain 1.
variants: [gelu, relu, silu, mish, golu, relu2, leaky_relu2, square, signed_square,
           glu, bilinear, reglu, geglu, swiglu, thin_gate, thin_down, linear]
baseline: gelu
checks:
  half_lr:
  gain_1: {ffn.gain: 1}
lrs: [0.025, 0.05, 0.1]
tune: {ffn.gain: [0.4, 1, 2.5, 6.25]}
seeds: 4
max_seeds: 14
margin: 0.02
overrides:
  ffn.module: public_ffns.py
  model: {d_model: 64, n_layers: 1, n_heads: 4, context: 8}
  arch.init: local
  tokenizer.vocab_size: 512
  optim.beta1: 0.7
  train: {steps: 110, batch_size: 128, eval_every: 0}
