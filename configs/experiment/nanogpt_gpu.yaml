# @package _global_
# nanoGPT's GPU recipe for Tiny Shakespeare. Give the text as data.path.
defaults:
  - override /model: nanogpt_gpu
  - override /arch: nanogpt
  - override /tokenizer: char
  - override /optim: nanogpt
data:
  path: ???
  val_fraction: 0.1
  test_fraction: 0
train:
  steps: 5000
  batch_size: 64
  eval_every: 250
  eval_tokens: 0
