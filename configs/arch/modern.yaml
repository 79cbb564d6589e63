norm: rmsnorm
position: rotary
qk_norm: true
tie_embeddings: false
bias: false
init: fan_in
