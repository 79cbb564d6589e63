"""What a study is about to do, and how long that may take."""

import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Iterator

import torch

from mini_transformer.config.schema import Settings, changed
from mini_transformer.console import duration, say, show_table, warn
from mini_transformer.data.batches import evaluation_rows
from mini_transformer.fairness.accounting import treatment_notes
from mini_transformer.run.spec import RunSpec, unused_settings
from mini_transformer.stats.arm import Arm
from mini_transformer.storage.reuse import deciding_settings
from mini_transformer.study.arms import HALF_LR, ArmConfig
from mini_transformer.study.plan import Plan
from mini_transformer.study.plan_training import asks_for_gpus
from mini_transformer.study.sizing import warmed_up_trainer
from mini_transformer.study.training import Training
from mini_transformer.training.device import Hardware

ONLY_SET_THE_WIDTH = ("ffn.ratio", "ffn.match", "ffn.hidden", "ffn.multiple_of")


def run_of(plan: Plan, arm: ArmConfig) -> RunSpec:
    task = plan.tasks[arm]
    assert isinstance(task, Training)
    return task


def show_plan(plan: Plan) -> None:
    searches = {arm.name: arm for arm in plan.design.arms}
    header = "Arm", "FFN", "FFN width", "Non-embedding parameters", "FLOPs/token", "LRs", "Differs by"
    show_table(header, [_row(plan, arm, searches[arm.name]) for arm in plan.arms])
    if plan.study.ladder:
        _show_rungs(plan)
    if reason := plan.spec.random_start:
        say(f"The arms start at random, and not with arch.init=local, since {reason}.")
    say(plan.summary())
    models = {arm: model for arm in plan.arms if (model := run_of(plan, arm).meta_model)}
    about_ffns = [f"{arm.label}: {note}" for arm, model in models.items() for note in treatment_notes(model)]
    about_runs = [*_unused_settings(plan), *_same_runs(plan), *_repeated_text(plan), *_no_gpu_asked_for(plan)]
    for warning in dict.fromkeys([*plan.notes, *about_ffns, *about_runs]):
        warn(warning)
    if plan.study.dry_run:
        _show_estimate(plan)


def _row(plan: Plan, arm: ArmConfig, designed: Arm) -> list[str]:
    name = f"{arm.name} ({arm.tuned})" if arm.tuned else arm.name
    run, base = run_of(plan, arm), run_of(plan, plan.spec.baseline_of(arm))
    if not run.sizes or not base.sizes:
        return [name, arm.config.ffn.label, "crashes", "", "", "", ""]
    parameters = run.sizes.params["non_embedding"]
    change = parameters / base.sizes.params["non_embedding"] - 1
    lrs = " ".join(f"{lr:g}" for lr in arm.lrs)
    if designed.carries_lr:
        lrs = "the best below" if designed.lr_factor == 1 else "half the main one"
    elif designed.below and len(arm.lrs) > 1:
        lrs = "near the best below"
    if designed.search.gains and not designed.carries_lr:
        lrs += ", then the gain"
    return [
        name,
        arm.config.ffn.label,
        str(run.sizes.ffn_hidden),
        f"{parameters:,} ({change:+.1%})",
        f"{run.sizes.flops['total']:,}",
        lrs,
        _differences(run, run_of(plan, plan.spec.baseline) if run is base else base),
    ]


def _differences(run: RunSpec, other: RunSpec) -> str:
    """Describes how two runs' settings differ, apart from the FFN and the LR, which have their own columns."""
    ours, theirs = deciding_settings(run.config), deciding_settings(other.config)
    keys = [key for key in ours if key not in ("ffn.name", "ffn.layers", "optim.lr") and ours[key] != theirs.get(key)]
    found = [f"{key}={ours[key]}" for key in keys]
    if run.inputs.data != other.inputs.data:
        found.append("its tokens")
    return ", ".join(found)


def _unused_settings(plan: Plan) -> Iterator[str]:
    """A setting that all arms share is there for those that use it."""
    by_arm = {
        arm: list(unused_settings(changed(arm.config, {"train.steps": run_of(plan, arm).config.train.steps})))
        for arm in plan.arms
    }
    for arm, warnings in by_arm.items():
        for warning in warnings:
            if all(warning in others for others in by_arm.values()):
                yield str(warning)
            elif arm.sets(warning.code) or warning.code == "optim.warmup":
                yield f"{arm.name}: {warning}"


def _no_gpu_asked_for(plan: Plan) -> Iterator[str]:
    if plan.study.launcher == "slurm" and plan.spec.baseline.config.device != "cpu" and not asks_for_gpus(plan.spec):
        yield (
            "These Slurm jobs ask for no GPU, so most clusters will run them on the CPU. "
            "Add study.slurm.gpus_per_node=1, or device=cpu if you mean that."
        )


def _same_runs(plan: Plan) -> Iterator[str]:
    def resolved(arm: ArmConfig) -> Settings:
        run = run_of(plan, arm)
        settings = {key: value for key, value in deciding_settings(run.config).items() if key not in ONLY_SET_THE_WIDTH}
        width = run.sizes.ffn_hidden if run.sizes else None
        search = arm.lrs, arm.gains, arm.cell_point == HALF_LR
        return settings | {"optim.lr": search, "width": width, "inputs": run.inputs, "code": run.code_hash}

    runs = [(arm, resolved(arm), resolved(plan.spec.baseline_of(arm))) for arm in plan.arms]
    for (first, *first_pair), (second, *second_pair) in itertools.combinations(runs, 2):
        if first.name != second.name and first_pair == second_pair:
            yield f"{first.name} and {second.name} resolve to the same run, and will get no verdict."


def _repeated_text(plan: Plan) -> Iterator[str]:
    passes = defaultdict[str, float](float)  # of the longest arm in each cell
    for arm in plan.arms:
        run, name = run_of(plan, arm), arm.cell or arm.name
        passes[name] = max(passes[name], run.config.tokens_per_run / run.corpus.meta["tokens"]["train"])
    if repeating := [f"{name} ({count:.2f} passes)" for name, count in passes.items() if count > 1]:
        yield f"These runs will repeat their data: {', '.join(repeating)}."


def _with_run_counts(plan: Plan) -> list[tuple[ArmConfig, RunSpec, int]]:
    """Each arm, with the runs that it has at least."""
    arms = {arm.name: arm for arm in reversed(plan.arms)}
    return [(arms[arm.name], run_of(plan, arms[arm.name]), plan.design.least_runs(arm)) for arm in plan.design.arms]


def _show_rungs(plan: Plan) -> None:
    cost, rows = Counter[str](), []
    for arm, run, count in _with_run_counts(plan):
        cost[arm.cell] += count * run.run_flops
    for arm, run, _ in _with_run_counts(plan):
        if arm.label == plan.study.baseline:
            config = run.config
            counts = config.model.n_layers, config.model.n_heads, config.train.steps, config.tokens_per_run
            of_rung = f"{cost[arm.cell]:.2e} ({cost[arm.cell] / cost.total():.0%})"
            rows.append([arm.cell, *(f"{count:,}" for count in counts), f"{run.run_flops:.2e}", of_rung])
    show_table(("Rung", "Layers", "Heads", "Steps", "Tokens", "FLOPs a run", "FLOPs of the rung"), rows)


def _show_estimate(plan: Plan) -> None:
    """Times a few real steps of each arm, as one worker would run them."""
    if plan.study.launcher == "slurm":
        say("For an estimate of the time, repeat this on a compute node with study.launcher=local.")
        return
    threads, seconds = torch.get_num_threads(), defaultdict[str, float](float)
    torch.set_num_threads(plan.share.threads)
    try:
        for arm, run, count in _with_run_counts(plan):
            seconds[arm.cell] += count * _run_seconds(run) / (plan.share.gpus or plan.share.workers)
    finally:
        torch.set_num_threads(threads)
    by_cell = "".join(f" {cell}: {duration(taken)}." for cell, taken in seconds.items() if cell)
    say(f"Estimated time from the start on this machine: {duration(sum(seconds.values()))}, uncompiled.{by_cell}")


def _run_seconds(run: RunSpec) -> float:
    config, corpus, eager = run.config, run.corpus, {"compile": "false"}
    train, times = config.train, []
    with Hardware(changed(config, eager)).activate():
        trainer = warmed_up_trainer(run, eager)
        with run.variants.running():
            for step in range(1, 6):
                began = time.perf_counter()
                trainer.train_step(min(step, train.steps)).grad_norm.cpu()
                times.append(time.perf_counter() - began)
    evaluations = 2 + ((train.steps - 1) // train.eval_every if train.eval_every else 0)
    evaluated = evaluations * len(evaluation_rows(corpus.tokens("val"), config)[0]) / train.batch_size
    return min(times) * (train.steps + evaluated / 3)  # a forward pass is a third of a step
