# GELU's tanh approximation, as in GPT-2.
name: gelu_tanh
