# Is SwiGLU better than ReLU and GELU? Under ten minutes on a laptop.
variants: [relu, gelu, swiglu]
baseline: gelu
lrs: [0.01, 0.02, 0.04]
seeds: 5
overrides:
  model: micro
  tokenizer.vocab_size: 1024
  train: {steps: 400, batch_size: 16, eval_every: 0, eval_tokens: 65536}
