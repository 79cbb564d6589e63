# Does the best FFN change with the optimiser? For Muon's side: report DIR --baseline "gelu optim=muon" --out DIR2
variants: [relu, gelu, relu2, swiglu, xielu]
grid:
  optim: [adamw, muon]
baseline: gelu optim=adamw
lrs: [0.01, 0.02, 0.04]
extend: 4
seeds: 5
overrides:
  model: micro
  tokenizer.vocab_size: 1024
  train: {steps: 400, batch_size: 16, eval_every: 0, eval_tokens: 65536}
