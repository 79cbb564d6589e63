# down(relu(up(x))^2)
name: relu2
