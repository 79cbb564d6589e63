# nanoGPT's shape for Shakespeare on a CPU.
d_model: 128
n_layers: 4
n_heads: 4
context: 64
