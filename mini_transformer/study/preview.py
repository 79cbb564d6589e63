"""What a study is about to do, and how long that may take."""

import itertools
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator

import torch

from mini_transformer.analysis.design import DesignArm
from mini_transformer.config.checks import changed
from mini_transformer.config.schema import Settings
from mini_transformer.console import duration, say, show_table, warn
from mini_transformer.data.batches import evaluation_rows
from mini_transformer.storage.identity import decisive
from mini_transformer.study.history import is_finished
from mini_transformer.study.plan import Plan
from mini_transformer.study.sizing import SizedArm
from mini_transformer.study.timing import warmed_up_trainer
from mini_transformer.training.hardware import Hardware
from mini_transformer.training.unused import unused_settings

ONLY_SET_THE_WIDTH = ("ffn.ratio", "ffn.match", "ffn.hidden", "ffn.multiple_of")


def show_plan(plan: Plan) -> None:
    study, design = plan.study, plan.design
    searches = {arm.name: arm for arm in design.arms}
    header = "Arm", "FFN", "FFN width", "Non-embedding parameters", "FLOPs/token", "LRs", "Differs by"
    show_table(header, [_row(plan, arm, searches[arm.name]) for arm in plan.arms])
    if study.ladder:
        _show_rungs(plan)
    if reason := plan.spec.random_start:
        say(f"The arms start at random, and not with arch.init=local, since {reason}.")
    say(plan.summary(is_finished(plan)))
    about_ffns = [f"{arm.label}: {note}" for arm in plan.arms for note in arm.notes]
    about_runs = [*_unused_settings(plan), *_same_runs(plan), *_repeated_text(plan), *_no_gpu_asked_for(plan)]
    for warning in dict.fromkeys([*plan.notes, *about_ffns, *about_runs]):
        warn(warning)


def _row(plan: Plan, arm: SizedArm, designed: DesignArm) -> list[str]:
    name, base = f"{arm.name} ({arm.tuned})" if arm.tuned else arm.name, plan.baseline_of(arm)
    if not arm.sizes or not base.sizes:
        return [name, arm.config.ffn.label, "crashes", "", "", "", ""]
    parameters = arm.sizes.params["non_embedding"]
    change = parameters / base.sizes.params["non_embedding"] - 1
    lrs = " ".join(f"{lr:g}" for lr in plan.lrs(arm))
    if designed.carries_lr:
        lrs = "the best below"
    elif designed.below and len(plan.lrs(arm)) > 1:
        lrs = "round the best below"
    return [
        name,
        arm.config.ffn.label,
        str(arm.sizes.ffn_hidden),
        f"{parameters:,} ({change:+.1%})",
        f"{arm.sizes.flops['total']:,}",
        lrs,
        _differences(arm, plan.baseline if arm is base else base),
    ]


def _differences(arm: SizedArm, other: SizedArm) -> str:
    """In the settings that they resolved to. The FFN and the LRs have columns of their own."""
    ours, theirs = decisive(arm.config), decisive(other.config)
    keys = [key for key in ours if key not in ("ffn.name", "ffn.layers", "optim.lr") and ours[key] != theirs.get(key)]
    found = [f"{key}={ours[key]}" for key in keys]
    if arm.identity.data != other.identity.data:
        found.append("its tokens")
    return ", ".join(found)


def _unused_settings(plan: Plan) -> Iterator[str]:
    """A setting that all arms share is there for those that use it."""
    by_arm = [(arm, list(unused_settings(arm.config))) for arm in plan.arms]
    for arm, warnings in by_arm:
        for warning in warnings:
            key = warning.partition("=")[0]
            if all(warning in others for _, others in by_arm):
                yield warning
            elif arm.sets(key) or key == "optim.warmup":
                yield f"{arm.name}: {warning}"


def _no_gpu_asked_for(plan: Plan) -> Iterator[str]:
    asks_for_gpus = re.search("gpus|gres", str(plan.study.slurm))
    if plan.study.launcher == "slurm" and plan.baseline.config.device != "cpu" and not asks_for_gpus:
        yield (
            "These Slurm jobs ask for no GPU, so most clusters will run them on the CPU. "
            "Add study.slurm.gpus_per_node=1, or device=cpu if you mean that."
        )


def _same_runs(plan: Plan) -> Iterator[str]:
    def resolved(arm: SizedArm) -> Settings:
        settings = {key: value for key, value in decisive(arm.config).items() if key not in ONLY_SET_THE_WIDTH}
        width = arm.sizes.ffn_hidden if arm.sizes else None
        return settings | {"optim.lr": plan.lrs(arm), "width": width, "identity": arm.identity}

    runs = [(arm, resolved(arm), resolved(plan.baseline_of(arm))) for arm in plan.arms]
    for (first, *first_pair), (second, *second_pair) in itertools.combinations(runs, 2):
        if first.name != second.name and first_pair == second_pair:
            yield f"{first.name} and {second.name} resolve to the same run, and will get no verdict."


def _repeated_text(plan: Plan) -> Iterator[str]:
    passes = {  # of the longest arm in each cell
        arm.cell or arm.name: arm.config.tokens_per_run / arm.corpus.meta["tokens"]["train"]
        for arm in sorted(plan.arms, key=lambda arm: arm.config.tokens_per_run)
    }
    if repeating := [f"{name} ({count:.2f} passes)" for name, count in passes.items() if count > 1]:
        yield f"These runs will repeat their data: {', '.join(repeating)}."


def _with_run_counts(plan: Plan) -> list[tuple[SizedArm, int]]:
    """Each arm, with the runs that it has at least."""
    by_name = {arm.name: arm for arm in reversed(plan.arms)}
    return [(by_name[arm.name], plan.design.least_runs(arm)) for arm in plan.design.arms]


def _show_rungs(plan: Plan) -> None:
    cost, rows = Counter[str](), []
    for arm, count in _with_run_counts(plan):
        cost[arm.cell] += count * arm.run_flops
    for arm, _ in _with_run_counts(plan):
        if arm.label == plan.study.baseline:
            config = arm.config
            counts = config.model.n_layers, config.model.n_heads, config.train.steps, config.tokens_per_run
            of_rung = f"{cost[arm.cell]:.2e} ({cost[arm.cell] / cost.total():.0%})"
            rows.append([arm.cell, *(f"{count:,}" for count in counts), f"{arm.run_flops:.2e}", of_rung])
    show_table(("Rung", "Layers", "Heads", "Steps", "Tokens", "FLOPs a run", "FLOPs of the rung"), rows)


def show_estimate(plan: Plan) -> None:
    """Times a few real steps of each arm, as one worker would run them."""
    if plan.study.launcher == "slurm":
        say("For an estimate of the time, repeat this on a compute node with study.launcher=local.")
        return
    threads, seconds = torch.get_num_threads(), defaultdict[str, float](float)
    torch.set_num_threads(plan.share.threads)
    try:
        for arm, count in _with_run_counts(plan):
            seconds[arm.cell] += count * _run_seconds(arm) / (plan.share.gpus or plan.share.workers)
    finally:
        torch.set_num_threads(threads)
    by_cell = "".join(f" {cell}: {duration(taken)}." for cell, taken in seconds.items() if cell)
    say(f"Estimated time from the start on this machine: {duration(sum(seconds.values()))}, uncompiled.{by_cell}")


def _run_seconds(arm: SizedArm) -> float:
    config, corpus, eager = arm.config, arm.corpus, {"compile": "false"}
    train, times = config.train, []
    with Hardware(changed(config, eager)).activate():
        trainer = warmed_up_trainer(arm, eager)
        with arm.variants.report_user_errors():
            for step in range(1, 6):
                began = time.perf_counter()
                trainer.train_step(min(step, train.steps)).grad_norm.cpu()
                times.append(time.perf_counter() - began)
    evaluations = 2 + ((train.steps - 1) // train.eval_every if train.eval_every else 0)
    evaluated = evaluations * len(evaluation_rows(corpus.tokens("val"), config)[0]) / train.batch_size
    return min(times) * (train.steps + evaluated / 3)  # a forward pass is a third of a step
