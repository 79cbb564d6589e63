command: python train_llama.py text.txt --activation {variant} --lr {lr} --seed {seed}
pattern: held-out loss (\S+)
variants: [silu, sigmoid]
lrs: [0.005, 0.01, 0.02]
workers: 2
