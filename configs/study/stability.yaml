# Which FFN spikes most?
# GPT-2's blocks have no QK-norm, and the LR keeps rising after the model has begun to learn.
# Each peak LR is a cell. They were chosen from trials of GELU alone, on other seeds.
variants:
  gelu:
  relu2:
  swiglu:
  gelu with QK-norm: {ffn: gelu, arch.qk_norm: true}  # a known remedy
across:
  optim.lr: [0.01, 0.015, 0.022]
metric: spikes
scores: [plateaus]
seeds: 16
overrides:
  model: {d_model: 64, n_layers: 4, n_heads: 4, context: 32}
  arch: gpt2
  optim: adamw
  optim.clip: 0  # clipping would hide what is being looked for
  optim.warmup: 0.75
  optim.decay: 0.2
  tokenizer.vocab_size: 512
  train: {steps: 400, batch_size: 16, eval_every: 0}
