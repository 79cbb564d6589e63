kind: bpe
vocab_size: 2048
