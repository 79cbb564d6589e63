name: adamw
lr: 0.001
beta2: 0.99
weight_decay: 0.1
warmup: 100
schedule: cosine
final_lr: 0.1
