"""How long the default recipe takes to reach the plain loop's last loss. `benchmark.py --to-loss` runs it.

The plain loop's LR is doubled for as long as that helps. The default recipe is not tuned. It makes whole runs of
several lengths, and its time is interpolated at the plain loop's validation loss.
"""

import math
import time
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch
from plain_loop import PlainLoop

from mini_transformer import load_config, train
from mini_transformer.config.schema import Config, changed
from mini_transformer.console import say, show_table
from mini_transformer.data.batches import evaluation_splits
from mini_transformer.data.cache import prepare
from mini_transformer.training.device import keep_freed_memory
from mini_transformer.training.optim import learning_rate

HALVINGS = 4


class Reached(NamedTuple):
    loss: float
    steps: float
    seconds: float


def plain_run(config: Config, lr_multiple: float) -> Reached:
    corpus, steps = prepare(config), config.train.steps
    torch.manual_seed(config.seed)
    loop, began = PlainLoop(config, corpus.tokens("train"), corpus.meta["vocab_size"]), time.perf_counter()
    for step in range(1, steps + 1):
        loop.step(lr_multiple * learning_rate(config.optim, steps, step))
    seconds = time.perf_counter() - began
    loop.model.eval()
    with torch.no_grad():
        return Reached(
            loop.loss(*map(torch.from_numpy, evaluation_splits(corpus, config)["val"].rows)).item(), steps, seconds
        )


def best_plain_run(config: Config) -> tuple[Reached, float]:
    """It doubles the config's LR for as long as that helps. Ours is not tuned."""
    best, multiple = plain_run(config, 1), 1
    while (run := plain_run(config, 2 * multiple)).loss < best.loss:
        best, multiple = run, 2 * multiple
    return best, multiple * config.optim.lr


def our_run(config: Config, steps: int) -> Reached:
    default = load_config()
    config = replace(changed(config, {"train.steps": steps}), arch=default.arch, optim=default.optim)
    with TemporaryDirectory() as parent:
        result = train(config, parent=parent, plots=False)
    return Reached(result.val_loss or math.inf, steps, result["train_seconds"])


def first_to_reach(config: Config, loss: float) -> Reached:
    """Each length is a whole run, with its own schedule. It interpolates between the two on either side of `loss`."""
    runs: list[Reached] = []
    for halvings in range(HALVINGS, -1, -1):
        runs.append(our_run(config, max(config.train.steps >> halvings, 1)))
        if runs[-1].loss <= loss:
            break
    if len(runs) == 1 or runs[-1].loss > loss:
        return runs[-1]
    short, long = np.log(runs[-2:])
    share = (short[0] - math.log(loss)) / (short[0] - long[0])
    return Reached(*np.exp(short + share * (long - short)))


def show_time_to_loss(config: Config) -> None:
    keep_freed_memory()  # as our runs do
    plain, lr = best_plain_run(config)
    loops = {f"transformers, LR {lr:g}": plain, "default recipe": first_to_reach(config, plain.loss)}
    rows = [
        (
            name,
            f"{loss:.3f}",
            f"{steps:,.0f}",
            f"{1e3 * seconds / steps:.1f}",
            f"{seconds:.1f}",
            f"{plain.seconds / seconds:.2f}",
        )
        for name, (loss, steps, seconds) in loops.items()
    ]
    show_table(("Loop", "Loss", "Steps", "Step, ms", "Seconds", "Speed-up"), rows)
    say("The loss is on the validation split, and the seconds are those of the steps.")
