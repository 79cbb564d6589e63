# down(sigmoid(gate(x)) * up(x))
name: glu
