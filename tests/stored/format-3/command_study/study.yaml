# Written by mini-transformer. To repeat the study: mini-transformer study study=THIS_FILE
variants:
- a
- bb
baseline: a
seeds: 2
command: sh trainer.sh {variant} {seed}
pattern: 'loss: (\S+)'
name: study
tuning: fit
overrides: {}
stored:
  format: 3
  arms:
  - a
  - bb
