# down(relu(gate(x)) * up(x))
name: reglu
