# Written by mini-transformer. To repeat the study: mini-transformer study study=THIS_FILE
variants:
- a
- bb
baseline: a
seeds: 2
command: sh trainer.sh {variant} {seed}
pattern: 'loss: (\S+)'
name: study
overrides: {}
stored:
  format: 5
  arms:
  - a
  - bb
