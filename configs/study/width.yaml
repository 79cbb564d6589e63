# Why 4x? Each ratio at the same d_model, then with d_model resized to have the parameters of ratio 4.
variants:
  ratio 0.5: {ffn.ratio: 0.5}
  ratio 1: {ffn.ratio: 1}
  ratio 2: {ffn.ratio: 2}
  ratio 4: {ffn.ratio: 4}
  ratio 8: {ffn.ratio: 8}
  ratio 0.5 resized: {ffn.ratio: 0.5, resize: true}
  ratio 1 resized: {ffn.ratio: 1, resize: true}
  ratio 2 resized: {ffn.ratio: 2, resize: true}
  ratio 8 resized: {ffn.ratio: 8, resize: true}
baseline: ratio 4
lrs: [0.01, 0.02, 0.04]
extend: 3
seeds: 5
overrides:
  model: micro
  tokenizer.vocab_size: 1024
  train: {steps: 400, batch_size: 16, eval_every: 0, eval_tokens: 65536}
