# down(gate(x) * up(x))
name: bilinear
