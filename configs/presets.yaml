# Which preset each group starts from. `ffn=NAME` also takes any registered variant, without a file.
defaults:
  - ffn: gelu
  - model: tiny
  - arch: modern
  - data: python
  - tokenizer: bpe
  - optim: muon
  - experiment: null
  - _self_
