"""Makes arms comparable: in parameters, in tokens, in training FLOPs or in time."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch

from mini_transformer.config.schema import Config, Settings, changed
from mini_transformer.console import say
from mini_transformer.fairness.accounting import build_on_meta, measure, sizes_of
from mini_transformer.fairness.build import GPT
from mini_transformer.fairness.widths import fit_parameters
from mini_transformer.plugins.lookup import Variants
from mini_transformer.run.spec import RunSpec
from mini_transformer.study.arms import ArmConfig
from mini_transformer.study.spec import StudySpec
from mini_transformer.training.device import Hardware
from mini_transformer.training.graph import warm_up_for_timing
from mini_transformer.training.step import Trainer

ROUNDS, STEPS_A_ROUND = 10, 3  # make a block, whose median passes over a moment's disturbance
LEAST_BLOCKS, MOST_SECONDS = 5, 120
KNOWN_WITHIN = 0.005  # the standard error of the log of the ratio, at which timing stops


def resized(config: Config, variants: Variants, target: int) -> Config:
    """Gives a model `target` non-embedding parameters: d_model comes near, and the FFN's width does the rest."""
    step = 2 * config.model.n_heads
    for _ in range(3):
        scale = (target / measure(config, 1, variants).params["non_embedding"]) ** 0.5
        config = changed(config, {"model.d_model": max(round(config.model.d_model * scale / step), 1) * step})
    model = build_on_meta(config, 1, variants)
    params = sizes_of(model).params
    left_for_ffns = target - params["non_embedding"] + params["ffn"]
    specs = list({ffn.module: ffn.spec for ffn in model.ffns if ffn.spec.hidden}.values())
    if not specs or left_for_ffns <= 0:
        return config
    hidden = fit_parameters(specs[0].site, specs[0].name, left_for_ffns // len(specs), config.ffn.multiple_of)
    return changed(config, {"ffn.hidden": hidden})


def rung_steps(spec: StudySpec, runs: Mapping[ArmConfig, RunSpec], arm: ArmConfig) -> int:
    """Every arm of a rung gets the tokens that its baseline's blocks and head call for."""
    baseline = runs[spec.baseline_of(arm)]
    assert baseline.sizes
    head = baseline.config.model.d_model * baseline.vocab_size
    tokens = spec.config.tokens_per_param * (baseline.sizes.params["non_embedding"] + head)
    whole_steps_for_all = math.lcm(*(run.config.tokens_per_step for run in runs.values()))
    return max(round(tokens / whole_steps_for_all), 1) * whole_steps_for_all // arm.config.tokens_per_step


def equal_flops_steps(spec: StudySpec, runs: Mapping[ArmConfig, RunSpec], arm: ArmConfig) -> int:
    return max(round(runs[spec.baseline_of(arm)].run_flops / runs[arm].step_flops), 1)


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
    """Times two steps in turns. Returns the ratio of their times, and the standard error of its log."""
    blocks, spent = list[float](), 0.0
    while True:
        log_ratios = []
        for turn in range(ROUNDS):
            if turn % 2:  # alternate which runs first
                our_time, their_time = ours(), theirs()
            else:
                their_time, our_time = theirs(), ours()
            log_ratios.append(math.log(our_time / their_time))
            spent += our_time + their_time
        blocks.append(statistics.median(log_ratios))
        if len(blocks) >= LEAST_BLOCKS:
            error = statistics.stdev(blocks) / math.sqrt(len(blocks))
            if error <= KNOWN_WITHIN or spent >= MOST_SECONDS:
                return math.exp(statistics.fmean(blocks)), error


def _trainers_alike(arm: RunSpec, baseline: RunSpec, names: tuple[str, str]) -> tuple[Trainer, Trainer]:
    """Builds both trainers. If only one can be compiled or captured, neither is, or that would decide the race."""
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
        warm_up_for_timing(trainer)
    return trainer


def _seconds(trainer: Trainer) -> float:
    with trainer.model.variants.running():
        began = time.perf_counter()
        metrics = [trainer.train_step(1) for _ in range(STEPS_A_ROUND)]
        metrics[-1].grad_norm.cpu()  # waits for the device
        return time.perf_counter() - began
