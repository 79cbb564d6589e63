# nanoGPT's shape for Shakespeare on a GPU.
d_model: 384
n_layers: 6
n_heads: 6
context: 256
dropout: 0.2
