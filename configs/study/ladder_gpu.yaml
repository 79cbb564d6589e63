# What is SwiGLU worth in compute, up to GPT-2's size? For GPUs.
# The runs of the top rung take 2.2 billion tokens each.
variants: [gelu, swiglu]
ladder: [256, 384, 512, 768]
tokens_per_param: 20
lrs: [0.0025, 0.005, 0.01]
seeds: 3
slurm: {gpus_per_node: 1}
overrides:
  model: gpt2
  data: fineweb_edu
  data.max_tokens: 2_500_000_000
  tokenizer.vocab_size: 32768
  train: {batch_size: 128, micro_batch_size: 16, eval_every: 0, eval_tokens: 1048576, checkpoint_every: 1000}
