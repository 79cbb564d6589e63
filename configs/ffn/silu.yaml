# down(silu(up(x)))
name: silu
