# Trains in about a minute on a laptop.
d_model: 128
n_layers: 4
n_heads: 4
context: 128
