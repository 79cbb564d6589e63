# What is SwiGLU worth in compute, and does that last as the model grows? About ten minutes on two cores.
variants: [gelu, swiglu]
ladder: [32, 48, 64]
tokens_per_param: 5
lrs: [0.02, 0.04, 0.08]
seeds: 4
overrides:
  model: {d_model: 64, n_layers: 4, n_heads: 4, context: 64}  # the shape that the rungs scale
  tokenizer.vocab_size: 512
  train: {batch_size: 16, eval_every: 0, eval_tokens: 65536, checkpoint_every: 1000}
