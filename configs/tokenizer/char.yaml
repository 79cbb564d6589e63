kind: char
vocab_size: 65  # read by `params` alone (Tiny Shakespeare's); a run takes the characters of its text
