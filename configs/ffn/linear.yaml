# The control for the nonlinearity: down(up(x))
name: linear
