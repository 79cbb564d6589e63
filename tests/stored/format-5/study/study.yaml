# Written by mini-transformer. To repeat the study: mini-transformer study study=THIS_FILE
variants:
- relu
- scaled
checks: deeper
baseline: relu
pairs: all
lrs:
- 0.1
seeds: 2
scores:
- int8
- spikes
name: study
overrides:
  ffn.module: own_ffn.py
  model.d_model: 8
  model.n_layers: 1
  model.n_heads: 2
  model.context: 8
  tokenizer: char
  data.path: /home/user/project/text.txt
  train.batch_size: 4
  device: cpu
  precision: fp32
  train.steps: 12
stored:
  format: 5
  modules:
    own_ffn.py: 0e9d0c98677e
  text:
  - 7f6ad327fdfd1e66
  arms:
  - relu main
  - scaled main
  - relu deeper
  - scaled deeper
