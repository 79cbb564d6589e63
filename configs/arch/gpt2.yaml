norm: layernorm
position: learned
qk_norm: false
tie_embeddings: true
bias: true
init: gpt2
