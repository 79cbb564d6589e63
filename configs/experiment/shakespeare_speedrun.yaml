# @package _global_
# The validation loss of nanogpt_cpu, on the same characters and split, in the least time. Give the text as data.path.
defaults:
  - override /ffn: swiglu
  - override /model: micro
  - override /tokenizer: char
model:
  n_layers: 2
ffn:
  ratio: 3
optim:
  lr: 0.035
  decay: 0.7
data:
  path: ???
  val_fraction: 0.1
  test_fraction: 0
train:
  steps: 320
  batch_size: 16
  eval_every: 0
  eval_tokens: 0
  checkpoint_every: 0
