# Which preset each group starts from. Keys that no preset sets have their defaults in mini_transformer/config.py.
# `ffn=NAME` needs no file here: it takes any registered variant.
defaults:
  - model: tiny
  - arch: modern
  - data: python
  - tokenizer: bpe
  - optim: muon
  - experiment: null
  - _self_
