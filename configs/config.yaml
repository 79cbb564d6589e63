# The Hydra app. `schema` has every key, with the defaults of mini_transformer/config/schema.py.
defaults:
  - schema
  - presets
  - optional typed_ffn: ${ffn}  # a typed ffn=NAME, which wins over an experiment
  - _self_
  - override hydra/job_logging: none

# The run folder is the record, so Hydra keeps none for a single run.
hydra:
  run: {dir: .}
  sweep: {subdir: .}
  output_subdir: null
  hydra_logging:
    root: {level: WARNING}
    loggers:
      hydra_plugins: {level: INFO}
