"""What a study is about to do, and how long that may take."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from mini_transformer.config.schema import Settings, changed
from mini_transformer.console import amount, duration, say, show_table, warn
from mini_transformer.fairness.accounting import treatment_notes
from mini_transformer.run.spec import RunSpec
from mini_transformer.run.summary import unused_settings
from mini_transformer.stats.arm import Arm
from mini_transformer.storage.reuse import deciding_settings
from mini_transformer.study.arms import HALF_LR, ArmConfig
from mini_transformer.study.estimate import folder_bytes, likely_seconds, over_all_runs, runs_of
from mini_transformer.study.plan import Plan
from mini_transformer.study.plan_training import asks_for_gpus
from mini_transformer.study.sizes import SIZE_KEYS
from mini_transformer.study.training import Training

ONLY_SET_THE_WIDTH = ("ffn.ratio", "ffn.match", "ffn.hidden", "ffn.multiple_of")


def run_of(plan: Plan, arm: ArmConfig) -> RunSpec:
    task = plan.tasks[arm]
    assert isinstance(task, Training)
    return task


def show_plan(plan: Plan) -> None:
    searches = {arm.name: arm for arm in plan.design.arms}
    header = "Arm", "FFN", "FFN width", "Non-embedding parameters", "FLOPs/token", "LRs", "Differs by"
    rows = [_row(plan, arm, searches[arm.name]) for arm in plan.arms]
    show_table(header, rows, optional=("LRs", "FFN width", "FLOPs/token", "FFN"))
    if plan.study.budget:
        _show_size(plan)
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


def _show_size(plan: Plan) -> None:
    run, settings = run_of(plan, plan.spec.baseline), plan.spec.settings
    assert run.sizes
    keys = [f"{key}={settings[key]}" for key in (*SIZE_KEYS, "train.micro_batch_size") if settings.get(key)]
    if plan.study.lrs:
        keys.append(f"study.lrs=[{','.join(f'{lr:g}' for lr in plan.study.lrs)}]")
    say(f"Size: {amount(run.sizes.params['total'])} parameters and {amount(run.config.tokens_per_run)} tokens, from")
    say(f"  {' '.join(keys)}")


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
        "" if arm.config.ffn.label == arm.label else arm.config.ffn.label,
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
        passes[name] = max(passes[name], run.passes)
    groups = itertools.groupby(passes, key=lambda name: round(passes[name], 2))
    if repeating := [f"{', '.join(names)} ({count:.2f} passes)" for count, names in groups if count > 1]:
        yield f"These runs will repeat their data: {', '.join(repeating)}."


def _show_rungs(plan: Plan) -> None:
    cost, rows, runs = defaultdict[str, float](float), [], runs_of(plan)
    cells = {arm.name: arm.cell for arm in plan.arms}
    for arm in plan.design.arms:
        cost[cells[arm.name]] += plan.design.likely_runs(arm) * runs[arm.name].run_flops
    for name in dict.fromkeys(arm.baseline for arm in plan.design.arms):
        config, cell = runs[name].config, cells[name]
        counts = config.model.n_layers, config.model.n_heads, config.train.steps, config.tokens_per_run
        of_rung = f"{cost[cell]:.2e} ({cost[cell] / sum(cost.values()):.0%})"
        rows.append([cell, *(f"{count:,}" for count in counts), f"{runs[name].run_flops:.2e}", of_rung])
    header = "Rung", "Layers", "Heads", "Steps", "Tokens", "FLOPs a run", "FLOPs of the rung"
    show_table(header, rows, optional=("Layers", "FLOPs a run", "Heads"))


def _show_estimate(plan: Plan) -> None:
    count, flops = over_all_runs(plan, lambda _: 1), over_all_runs(plan, lambda run: run.run_flops)
    megabytes = over_all_runs(plan, folder_bytes) / 1e6
    disk = f"{megabytes:,.0f} MB" if megabytes < 1000 else f"{megabytes / 1000:,.1f} GB"
    say(f"Likely cost from the start: {count:.0f} runs, {flops:.1e} FLOPs and {disk} of disk.")
    if plan.study.launcher == "slurm":
        say("For an estimate of the time, repeat this on a compute node with study.launcher=local.")
    else:
        say(f"Likely time on this machine, uncompiled: {duration(likely_seconds(plan))}.")
