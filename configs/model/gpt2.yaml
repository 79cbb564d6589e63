# The shape of GPT-2 small.
d_model: 768
n_layers: 12
n_heads: 12
context: 1024
