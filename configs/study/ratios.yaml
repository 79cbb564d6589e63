# Why is an FFN four times as wide as the model?
# A narrower FFN costs less for each token, so it trains on more of them: all arms spend the same FLOPs.
variants:
  ratio 4: {ffn.ratio: 4}
  ratio 1: {ffn.ratio: 1}
  ratio 2: {ffn.ratio: 2}
  ratio 8: {ffn.ratio: 8}
  none: {ffn: none}
equal_flops: true
ladder: [32, 48]  # the second rung gives the slope that turns a gap into a multiplier
tokens_per_param: 8
lrs: [0.015, 0.03, 0.06]
seeds: 4
overrides:
  model: {d_model: 64, n_layers: 1, n_heads: 4, context: 32}  # the shape that the rungs scale
  arch.init: local
  tokenizer.vocab_size: 512
  train: {batch_size: 32, eval_every: 0, checkpoint_every: 1000}
