# down(gelu(gate(x)) * up(x))
name: geglu
