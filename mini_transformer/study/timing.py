"""`study.equal_time`: how many steps an arm takes in the time of its baseline's."""

import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from mini_transformer.config.checks import changed
from mini_transformer.config.schema import Settings
from mini_transformer.console import say
from mini_transformer.fairness.build import GPT
from mini_transformer.run.spec import RunSpec
from mini_transformer.training.hardware import Hardware
from mini_transformer.training.step import Trainer
from mini_transformer.training.warm_up import warm_up

ROUNDS, STEPS_A_ROUND = 10, 3  # make a block, whose median passes over a moment's disturbance
LEAST_BLOCKS, MOST_SECONDS = 5, 120
KNOWN_WITHIN = 0.005  # the standard error of the log of the ratio, at which timing stops


class Timing(NamedTuple):
    steps: int
    error: float  # the standard error of their log


def equal_time_steps(arm: RunSpec, baseline: RunSpec, names: tuple[str, str], threads: int) -> Timing:
    threads_before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with Hardware(baseline.config).activate():
            ours, theirs = _trainers_alike(arm, baseline, names)
            ratio, error = time_ratio(partial(_seconds, ours), partial(_seconds, theirs))
    finally:
        torch.set_num_threads(threads_before)
    steps = max(round(baseline.config.train.steps / ratio), 1)
    say(
        f"A step of {names[0]} takes {ratio:.3f} times as long as one of {names[1]}, "
        f"with a standard error of {error:.1%}, so it gets {steps:,} steps."
    )
    return Timing(steps, error)


def time_ratio(ours: Callable[[], float], theirs: Callable[[], float]) -> tuple[float, float]:
    """With the standard error of its log. The two take turns, so that a busy machine slows them alike."""
    blocks, spent = list[float](), 0.0
    while True:
        times = [(ours(), theirs()) if turn % 2 else (theirs(), ours())[::-1] for turn in range(ROUNDS)]
        blocks.append(statistics.median(math.log(first / second) for first, second in times))
        spent += sum(map(sum, times))
        if len(blocks) >= LEAST_BLOCKS:
            error = statistics.stdev(blocks) / math.sqrt(len(blocks))
            if error <= KNOWN_WITHIN or spent >= MOST_SECONDS:
                return math.exp(statistics.fmean(blocks)), error


def _trainers_alike(arm: RunSpec, baseline: RunSpec, names: tuple[str, str]) -> tuple[Trainer, Trainer]:
    """If only one can be compiled or captured, neither is. That would outweigh any difference between their FFNs."""
    ours, theirs = warmed_up_trainer(arm, {}), warmed_up_trainer(baseline, {})
    off: Settings = {}
    if ours.hardware.compiled != theirs.hardware.compiled:
        off["compile"] = "false"
    if bool(ours.replay) != bool(theirs.replay):
        off["train.cuda_graph"] = "false"
    if not off:
        return ours, theirs
    del ours, theirs
    say(f"Timing both {names[0]} and {names[1]} with {' '.join(f'{key}=false' for key in off)}.")
    return warmed_up_trainer(arm, off), warmed_up_trainer(baseline, off)


def warmed_up_trainer(arm: RunSpec, changes: Settings) -> Trainer:
    config = changed(arm.config, changes)
    with arm.variants.running():
        model = GPT(config, arm.vocab_size, arm.variants)
        trainer = Trainer(config, Hardware(config), arm.corpus.tokens("train"), model)
        warm_up(trainer)
    return trainer


def _seconds(trainer: Trainer) -> float:
    with trainer.model.variants.running():
        began = time.perf_counter()
        metrics = [trainer.train_step(1) for _ in range(STEPS_A_ROUND)]
        metrics[-1].grad_norm.cpu()  # waits for the device
        return time.perf_counter() - began
