ffn:
  name: scaled
  module:
  - /home/user/project/own_ffn.py
  - /home/user/project/own_norm.py
  ratio: 4
  match: params
  hidden: null
  multiple_of: null
  bias: null
  dropout: null
  hidden_dropout: 0.0
  init: standard
  shared: false
  layers: null
  options:
    scale: 2
  expert: swiglu
  experts: 4
  top_k: 2
  balance: 0.001
model:
  d_model: 8
  n_layers: 1
  n_heads: 2
  context: 8
  dropout: 0.0
arch:
  norm: torch_rms
  position: rotary
  qk_norm: true
  tie_embeddings: false
  bias: false
  init: fan_in
  attention: standard
  parallel: false
  macaron: false
  local_mixing: false
  norm_position: pre
  base_width: null
data:
  path: /home/user/project/text.txt
  val_path: null
  test_path: null
  hub: null
  subset: null
  revision: null
  column: text
  lines: false
  encoding: utf-8
  max_tokens: null
  val_fraction: 0.05
  test_fraction: 0.05
  cache_dir: null
tokenizer:
  kind: char
  vocab_size: 20
  name: null
optim:
  name: muon
  lr: 0.01
  warmup: 0.05
  schedule: wsd
  decay: 0.5
  final_lr: 0.0
  beta1: 0.9
  beta2: 0.95
  momentum: 0.9
  weight_decay: 0.0
  clip: 1.0
  adaptive_clip: false
  skip_spikes: false
  z_loss: 0.0
train:
  steps: 12
  batch_size: 4
  micro_batch_size: null
  eval_every: 100
  eval_tokens: null
  checkpoint_every: 250
  activation_checkpointing: false
  diagnostics: true
  cuda_graph: auto
  deterministic: true
wandb:
  mode: disabled
  project: mini-transformer
  group: null
seed: 0
device: cpu
precision: fp32
compile: auto
run_dir: null
overwrite: false
reuse: same_code
init_from: null
trust_code: false
