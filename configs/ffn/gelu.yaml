# down(gelu(up(x)))
name: gelu
