# down(relu(up(x)))
name: relu
