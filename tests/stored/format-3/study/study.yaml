# Written by mini-transformer. To repeat the study: mini-transformer study study=THIS_FILE
variants:
- relu
- scaled
baseline: relu
lrs:
- 0.05
- 0.1
- 0.2
extend: 0
seeds: 2
scores:
- int8
name: study
tuning: fit
overrides:
  model.d_model: 8
  model.n_layers: 1
  model.n_heads: 2
  model.context: 8
  tokenizer: char
  data.path: text.txt
  train.batch_size: 4
  device: cpu
  precision: fp32
  ffn.module: own_ffn.py
  train.steps: 12
stored:
  format: 3
  modules:
    own_ffn.py: ef0489262880
  text:
  - 7f6ad327fdfd1e66
  arms:
  - relu
  - scaled
