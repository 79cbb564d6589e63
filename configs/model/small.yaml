# 25M non-embedding parameters: minutes on a GPU.
d_model: 512
n_layers: 8
n_heads: 8
context: 512
