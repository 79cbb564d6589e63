"""What a study is about to do, and how long that may take."""

import time
from collections import Counter, defaultdict
from dataclasses import replace

import torch

from mini_transformer.console import duration, say, show_table, warn
from mini_transformer.data.batches import evaluation_rows
from mini_transformer.data.cache import Corpus
from mini_transformer.model.gpt import GPT
from mini_transformer.study.arms import Arm
from mini_transformer.study.plan import Plan
from mini_transformer.training.hardware import Hardware
from mini_transformer.training.step import Trainer


def show_plan(plan: Plan) -> None:
    arms, study, rows = plan.spec.arms, plan.study, []
    for arm in arms:
        if arm.name not in plan.sizes:
            rows.append((arm.name, arm.config.ffn.label, "crashes", "", "", ""))
            continue
        sizes, base = plan.sizes[arm.name], plan.sizes[plan.spec.baseline_of(arm).name]
        change = sizes.params["non_embedding"] / base.params["non_embedding"] - 1
        size = f"{sizes.params['non_embedding']:,} ({change:+.1%})"
        lrs = " ".join(f"{lr:g}" for lr in plan.lrs(arm))
        if plan.carries_lr(arm) or (plan.below(arm) and len(plan.lrs(arm)) > 1):
            lrs = "the best below" if plan.carries_lr(arm) else "round the best below"
        rows.append((arm.name, arm.config.ffn.label, str(sizes.ffn_hidden), size, f"{sizes.flops['total']:,}", lrs))
    show_table(("Arm", "FFN", "FFN width", "Non-embedding parameters", "FLOPs/token", "LRs"), rows)
    if study.ladder:
        _show_rungs(plan)
    tuned = sum(plan.run_count(arm) > study.seeds for arm in arms)
    more = study.extend * tuned + (plan.looks[-1] - study.seeds) * len(arms)
    further = f" and up to {more} more for longer searches and undecided arms," if more else ""
    where = f"{plan.workers} at a time" if study.launcher == "local" else "through submitit"
    say(
        f"Plan: {sum(map(plan.run_count, arms))} runs,{further} {where}. "
        f"Baseline: {study.baseline}. Seeds: {', then '.join(map(str, plan.looks))}. Folder: {plan.folder}"
    )
    passes = {  # of the longest arm in each cell
        arm.cell or arm.name: arm.config.tokens_per_run / plan.corpora[arm.name].meta["tokens"]["train"]
        for arm in sorted(arms, key=lambda arm: arm.config.tokens_per_run)
    }
    if repeating := [f"{name} ({count:.2f} passes)" for name, count in passes.items() if count > 1]:
        warn(f"These runs will repeat their data: {', '.join(repeating)}.")


def _show_rungs(plan: Plan) -> None:
    cost = Counter[str]()
    for arm in plan.spec.arms:
        cost[arm.cell] += plan.run_count(arm) * plan.run_flops(arm)
    rows = [
        (arm.cell, str(arm.config.model.n_layers), str(arm.config.model.n_heads), f"{arm.config.train.steps:,}")
        + (f"{arm.config.tokens_per_run:,}", f"{plan.run_flops(arm):.2e}")
        + (f"{cost[arm.cell]:.2e} ({cost[arm.cell] / cost.total():.0%})",)
        for arm in plan.spec.arms
        if arm.label == plan.study.baseline
    ]
    show_table(("Rung", "Layers", "Heads", "Steps", "Tokens", "FLOPs a run", "FLOPs of the rung"), rows)


def show_estimate(plan: Plan) -> None:
    """Times a few real steps of each arm, as one worker would run them."""
    if plan.study.launcher == "slurm":
        say("For an estimate of the time, repeat this on a compute node with study.launcher=local.")
        return
    threads, seconds = torch.get_num_threads(), defaultdict[str, float](float)
    torch.set_num_threads(plan.threads)
    try:
        for arm in plan.spec.arms:
            seconds[arm.cell] += (
                plan.run_count(arm) * _run_seconds(arm, plan.corpora[arm.name]) / (plan.gpus or plan.workers)
            )
    finally:
        torch.set_num_threads(threads)
    by_cell = "".join(f" {cell}: {duration(taken)}." for cell, taken in seconds.items() if cell)
    say(f"Estimated time from the start on this machine: {duration(sum(seconds.values()))}, uncompiled.{by_cell}")


def _run_seconds(arm: Arm, corpus: Corpus) -> float:
    config = replace(arm.config, compile="false")
    hardware, train, times = Hardware(config), config.train, []
    with hardware.activate(), arm.variants.blame():
        trainer = Trainer(
            config, hardware, corpus.tokens("train"), GPT(config, corpus.meta["vocab_size"], arm.variants)
        )
        for step in range(1, 6):
            began = time.perf_counter()
            trainer.train_step(min(step, train.steps)).grad_norm.cpu()
            times.append(time.perf_counter() - began)
    evaluations = 2 + ((train.steps - 1) // train.eval_every if train.eval_every else 0)
    evaluated = evaluations * len(evaluation_rows(corpus.tokens("val"), config)[0]) / train.batch_size
    return min(times) * (train.steps + evaluated / 3)  # a forward pass is a third of a step
