# What are ReLU, squared ReLU and SwiGLU worth against GELU, and does that last as the model grows?
variants: [gelu, relu, relu2, swiglu, none]
ladder: [24, 32, 40, 56]
tokens_per_param: 20
lrs: [0.02, 0.04, 0.08]
extend: 3
seeds: 4
overrides:
  model: {d_model: 64, n_layers: 4, n_heads: 4, context: 64}  # the shape that the rungs scale
  tokenizer.vocab_size: 512
  train: {batch_size: 16, eval_every: 0, eval_tokens: 65536, checkpoint_every: 1000}
