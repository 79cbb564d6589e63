# Does a laptop's verdict hold at 10M parameters? It needs a GPU.
# The model is a plain GPT that starts at random, and the study is sized for one H100.
# Each run makes two passes over the built-in text. Stop it at any time, and the same command resumes it.
variants: [gelu, relu, silu, glu, reglu, swiglu, relu2, linear]
baseline: gelu
lrs: [0.002, 0.004, 0.008]
seeds: 3
margin: 0.02
overrides:
  model: {d_model: 384, n_layers: 6, n_heads: 6, context: 256}
  tokenizer.vocab_size: 512
  train: {steps: 950, batch_size: 32, eval_every: 0, eval_tokens: 131072}
