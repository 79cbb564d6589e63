# GPT-2 blocks without biases.
defaults:
  - gpt2
  - _self_
bias: false
