# Which FFN spikes or diverges first as the LR rises? The sweep is the result, so one seed confirms, with no verdict.
variants: [relu, gelu, relu2, swiglu]
grid:
  arch.qk_norm: [true, false]
lrs: [0.003, 0.01, 0.03, 0.1, 0.3, 1.0]
extend: 0
seeds: 1
overrides:
  model: micro
  optim: adamw
  optim.clip: 0  # clipping would hide what is being looked for
  tokenizer.vocab_size: 1024
  train: {steps: 400, batch_size: 16, eval_every: 0, eval_tokens: 65536}
