name: adamw
lr: 0.003
