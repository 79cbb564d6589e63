# down(silu(gate(x)) * up(x))
name: swiglu
