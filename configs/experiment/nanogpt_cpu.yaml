# @package _global_
# nanoGPT's CPU recipe for Tiny Shakespeare. Give the text as data.path.
defaults:
  - override /model: nanogpt_cpu
  - override /arch: nanogpt
  - override /tokenizer: char
  - override /optim: nanogpt
data:
  path: ???
  val_fraction: 0.1
  test_fraction: 0
train:
  steps: 2000
  batch_size: 12
  eval_every: 500
  eval_tokens: 0
