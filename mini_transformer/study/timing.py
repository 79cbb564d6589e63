"""`study.equal_time`: how many steps an arm takes in the time of its baseline's."""

import statistics
import time

import torch

from mini_transformer.config.checks import changed
from mini_transformer.config.schema import Settings
from mini_transformer.console import say
from mini_transformer.fairness.build import GPT
from mini_transformer.study.sizing import SizedArm
from mini_transformer.training.hardware import Hardware
from mini_transformer.training.step import Trainer
from mini_transformer.training.warm_up import warm_up

ROUNDS, STEPS_A_ROUND = 15, 3


def equal_time_steps(arm: SizedArm, baseline: SizedArm, threads: int) -> int:
    """The two take turns, so that a busy machine slows them alike."""
    threads_before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with Hardware(baseline.config).activate():
            ours, theirs = _trainers_alike(arm, baseline)
            ratios = [_seconds(ours) / _seconds(theirs) for _ in range(ROUNDS + 1)][1:]
    finally:
        torch.set_num_threads(threads_before)
    ratio = statistics.median(ratios)
    steps = max(round(baseline.config.train.steps / ratio), 1)
    say(f"A step of {arm.name} takes {ratio:.2f} times as long as one of {baseline.name}, so it gets {steps:,} steps.")
    return steps


def _trainers_alike(arm: SizedArm, baseline: SizedArm) -> tuple[Trainer, Trainer]:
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
    say(f"Timing both {arm.name} and {baseline.name} with {' '.join(f'{key}=false' for key in off)}.")
    return warmed_up_trainer(arm, off), warmed_up_trainer(baseline, off)


def warmed_up_trainer(arm: SizedArm, changes: Settings) -> Trainer:
    config = changed(arm.config, changes)
    with arm.variants.report_user_errors():
        model = GPT(config, arm.corpus.meta["vocab_size"], arm.variants)
        trainer = Trainer(config, Hardware(config), arm.corpus.tokens("train"), model)
        warm_up(trainer)
    return trainer


def _seconds(trainer: Trainer) -> float:
    with trainer.model.variants.report_user_errors():
        began = time.perf_counter()
        metrics = [trainer.train_step(1) for _ in range(STEPS_A_ROUND)]
        metrics[-1].grad_norm.cpu()  # waits for the device
        return time.perf_counter() - began
