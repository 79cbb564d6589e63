"""What the name of a logged value says that it is."""

import re
from functools import lru_cache

HELD_OUT = {"val", "valid", "validation", "eval", "evaluation", "test", "dev"}
NOT_THE_LOSS = {"scale", "scaler", "scaling", "weight", "coef", "min", "max", "std", "best", "aux", "z", "time"}
OTHER_METRICS = {"lr", "learning", "acc", "accuracy", "norm", "grad", "ppl", "perplexity", "throughput", "mfu", "epoch"}
LIKE_A_LOSS = {"bpb", "bpc", "bits", "nll", "ce", "xent", "entropy"}
STEP_WORDS = {"step", "steps", "iter", "iters", "iteration", "iterations", "it", "updates", "batch"}
LEADING_NUMBER = "the line's first number"
RUN_LABELS = {"run", "run id", "run name", "name", "seed", "trial", "experiment", "exp", "model", "variant", "config"}


@lru_cache(maxsize=4096)
def words(name: str) -> tuple[str, ...]:
    """Of the metric itself: W&B puts the run's name and a dash before it."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[a-z])(?=loss)", " ", name.rpartition(" - ")[2])
    return tuple(re.findall("[a-z]+", spaced.lower()))


def is_loss(name: str) -> bool:
    own = set(words(name.rpartition("/")[2]))
    return bool({"loss", "losses"} & set(words(name))) and not own & (NOT_THE_LOSS | OTHER_METRICS - {"epoch"})


def is_held_out(name: str) -> bool:
    return bool(HELD_OUT & set(words(name)))


def loss_rank(name: str) -> int:
    """Higher for a name that is more plainly the loss of each step."""
    found = set(words(name)) - HELD_OUT
    if "epoch" in found:
        return 1
    return 3 if found <= {"loss", "losses", "train", "training", "step", "batch", "lm", "total"} else 2


def step_rank(name: str) -> int:
    """0 for what is no step. The trainer's own count ranks above a logger's."""
    if name == LEADING_NUMBER:
        return 1
    found = words(name)
    if not found or found[-1] not in STEP_WORDS:
        return 0
    if {"loss", "per", "max", "total", "warmup", "time", "ms", "sec", "s"} & set(found):
        return 0
    if "global" in found and found[-1] != "batch":
        return 4
    if name.strip().startswith("_") or found[-1] in ("batch", "it"):
        return 1
    return 3 if len(found) == 1 else 2


def is_lr(name: str) -> bool:
    return words(name)[-1:] == ("lr",) or words(name)[-2:] == ("learning", "rate")


def is_clock(name: str) -> bool:
    return words(name) in (("wall", "time"), ("timestamp",))


def is_date(name: str) -> bool:
    return bool({"time", "timestamp", "date", "datetime"} & set(words(name)))


def is_run_label(name: str) -> bool:
    return " ".join(words(name)) in RUN_LABELS
