variants:
  plain: {ffn: gelu}
  dyt: {arch.norm: dyt}
  gated: {arch.attention: gated, resize: true}
  lion: {optim.name: lion}
seeds: 4
max_seeds: 14
margin: 0.02
overrides:
  ffn.module: [dyt.py, gated_attention.py, lion.py]
  model: {d_model: 64, n_layers: 2, n_heads: 4, context: 16}
  tokenizer.vocab_size: 512
  train: {steps: 200, batch_size: 32, eval_every: 0}
