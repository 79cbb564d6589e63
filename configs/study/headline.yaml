# What are ReLU and SwiGLU worth in compute, as the model grows?
variants: [gelu, relu, swiglu, none]
ladder: [32, 48, 64]
tokens_per_param: 8
lrs: [0.015, 0.03, 0.06]
seeds: 4
overrides:
  model: {d_model: 64, n_layers: 1, n_heads: 4, context: 32}  # the shape that the rungs scale
  arch.init: local
  tokenizer.vocab_size: 512
  train: {batch_size: 32, eval_every: 0, checkpoint_every: 1000}
