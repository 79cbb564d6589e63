# Is SwiGLU better than ReLU and GELU? Under five minutes on two cores.
variants: [relu, gelu, swiglu]
baseline: gelu
lrs: [0.01, 0.02, 0.04]
seeds: 3
max_seeds: 5
margin: 0.02
overrides:
  model: micro
  tokenizer.vocab_size: 1024
  train: {steps: 400, batch_size: 16, eval_every: 0, eval_tokens: 65536}
