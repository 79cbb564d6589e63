# A first look at whether the best FFN changes with the optimiser. study=optimisers trains for longer, with a control.
variants: [relu, gelu, relu2, swiglu, xielu]
across:
  optim: [adamw, muon]
baseline: gelu
lrs: [0.01, 0.02, 0.04]
extend: 4
seeds: 5
overrides:
  model: micro
  tokenizer.vocab_size: 1024
  train: {steps: 400, batch_size: 16, eval_every: 0, eval_tokens: 65536}
