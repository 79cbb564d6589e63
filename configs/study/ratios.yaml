# Why 4x? A narrower FFN costs less for each token, so it trains on more of them: all arms spend the same FLOPs.
variants:
  ratio 4: {ffn.ratio: 4}
  ratio 1: {ffn.ratio: 1}
  ratio 2: {ffn.ratio: 2}
  ratio 8: {ffn.ratio: 8}
  none: {ffn: none}
equal_flops: true
ladder: [24, 32]  # the second rung gives the slope that turns a gap into a multiplier
tokens_per_param: 40
lrs: [0.02, 0.04, 0.08]
extend: 3
seeds: 4
overrides:
  model: {d_model: 64, n_layers: 4, n_heads: 4, context: 64}  # the shape that the rungs scale
  tokenizer.vocab_size: 512
  train: {batch_size: 16, eval_every: 0, eval_tokens: 65536, checkpoint_every: 1000}
