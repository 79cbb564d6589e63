# For studies of a hundred runs on a laptop.
d_model: 64
n_layers: 3
n_heads: 2
context: 64
