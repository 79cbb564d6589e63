"""`study.equal_time`: how many steps an arm takes in the time of its baseline's."""

import statistics
import time

import torch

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
            ours, theirs = _trainer(arm), _trainer(baseline)
            ratios = [_seconds(ours) / _seconds(theirs) for _ in range(ROUNDS + 1)][1:]
    finally:
        torch.set_num_threads(threads_before)
    ratio = statistics.median(ratios)
    steps = max(round(baseline.config.train.steps / ratio), 1)
    say(f"A step of {arm.name} takes {ratio:.2f} times as long as one of {baseline.name}, so it gets {steps:,} steps.")
    return steps


def _trainer(arm: SizedArm) -> Trainer:
    with arm.variants.report_user_errors():
        model = GPT(arm.config, arm.corpus.meta["vocab_size"], arm.variants)
        trainer = Trainer(arm.config, Hardware(arm.config), arm.corpus.tokens("train"), model)
        warm_up(trainer)
    return trainer


def _seconds(trainer: Trainer) -> float:
    with trainer.model.variants.report_user_errors():
        began = time.perf_counter()
        metrics = [trainer.train_step(1) for _ in range(STEPS_A_ROUND)]
        metrics[-1].grad_norm.cpu()  # waits for the device
        return time.perf_counter() - began
