"""What --help says."""

import textwrap

from mini_transformer.config.compose import presets
from mini_transformer.config.schema import GROUPS

RUN = """\
`train` trains one GPT. `params` counts its parameters, and `prepare` tokenizes
its text. All three take presets and keys, as NAME=VALUE.

Examples:
  mini-transformer train ffn=swiglu
  mini-transformer train ffn=relu2 model=small data.path=my_text.txt
  mini-transformer train -m ffn=relu,gelu,swiglu ffn.ratio=2,4

Presets:
{presets}

Keys:
  ffn.ratio=4          the FFN's size, as that of a plain FFN 4 times as wide
  ffn.module=FILE.py   a file that registers FFNs of your own
  data.path=FILE       your own text; by default, Python's standard library
  train.steps=500      the length of the run
  train.batch_size=8   sequences in a step
  optim.lr=0.01        the learning rate
  model.d_model=128    the width; also model.n_layers, .n_heads and .context
  seed=0               decides the weights and the batches
  device=auto          cpu, cuda or mps
  precision=auto       fp32, bf16 or fp16
  run_dir=DIR          the run's folder; by default, a new one under runs/
  init_from=DIR        start from the weights of an earlier run
  wandb.mode=disabled  offline or online mirrors the run to W&B

Flags:
  -m                   sweep: run every combination of the values given
  --cfg job            print every key with its value, and stop
  --config-dir DIR     add presets of your own
  --trust-code         let the code in someone else's run folder run
  --hydra-help         list Hydra's other flags"""

STUDY = """\
Examples:
  mini-transformer study study=quick
  mini-transformer study study=quick study.budget=20m --dry-run
  mini-transformer study study=quick ffn.module=my_ffn.py \\
    "study.variants=[gelu,mine]"

Presets, as study=NAME. study=FILE.yaml reads one of your own.
{presets}

Keys. Those of `train --help` work too, and apply to every run.
  study.variants=[a,b]        the FFNs to compare, called arms
  study.baseline=a            the arm that the others are compared with
  study.budget=20m            take the largest size that fits in this time
  study.seeds=5               seeds for every arm
  study.max_seeds=12          seeds that an undecided arm may reach
  study.lrs=[0.01,0.02,0.04]  where each arm's search for its LR starts
  study.margin=0.02           a gap in loss that is too small to matter
  study.checks=[longer]       repeat the comparison with one thing changed
  study.grid.ffn.ratio=[2,4]  an arm for each value of any key
  study.dir=DIR               its folder; by default, one under studies/
  study.workers=2             runs at a time; by default, one for each core
  study.launcher=slurm        submit the runs to Slurm"""


def run_help(config_dir: str | None) -> str:
    lines = (f"  {group + '=':<12} {', '.join(presets(group, config_dir))}" for group in ("ffn", *GROUPS))
    return RUN.format(presets="\n".join(textwrap.fill(line, 80, subsequent_indent=" " * 15) for line in lines))


def study_help() -> str:
    """A preset's first line is the question that it asks."""
    questions = {name: path.read_text("utf-8").splitlines()[0] for name, path in presets("study", None).items()}
    return STUDY.format(presets="\n".join(f"  {name:<12} {line.lstrip('# ')}" for name, line in questions.items()))
