"""`study.budget`: the largest size that fits in a given time, and the next step after a study has ended."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mini_transformer.config.schema import digest
from mini_transformer.console import amount, briefly, duration, say, say_command, warn
from mini_transformer.data.cache import prepare
from mini_transformer.errors import InputError
from mini_transformer.storage.files import slug
from mini_transformer.storage.reuse import run_key, study_name
from mini_transformer.study.estimate import likely_seconds, runs_of, study_seconds
from mini_transformer.study.plan import Plan
from mini_transformer.study.plan_training import plan_training
from mini_transformer.study.records import StudyRecord
from mini_transformer.study.sizes import GROWTH, SIZES, Size, size_of
from mini_transformer.study.spec import StudySpec
from mini_transformer.study.store import STUDIES, STUDY_FILE, has_study_file

STEP_UP = 10  # the compute of the next step, over that of a study
SLOWDOWN = 8  # how much longer it takes along the family, since a larger size uses the hardware better


def plan_within_budget(spec: StudySpec, spec_at: Callable[[Size], StudySpec]) -> Plan:
    """`spec` is the study at the smallest size. The choice goes into study.json, and is found there again."""
    study = spec.config
    with briefly():
        name = study_name(study.name, spec.shared, prepare(spec.baseline.config).meta["fingerprint"])
        arms = [(run_key(arm.config, arm.name), arm.lrs, arm.gains) for arm in spec.arms]
        request = digest(name, arms, study.seeds, study.max_seeds, study.budget_seconds)
        size = _stored_choice(spec, request) or _largest_that_fits(spec, spec_at)
    plan = plan_training(spec_at(size))
    plan.facts["budgets"] |= {request: size._asdict()}
    return plan


def _stored_choice(spec: StudySpec, request: str) -> Size | None:
    study = spec.config
    for folder in [Path(study.dir).expanduser()] if study.dir else sorted(STUDIES.glob(f"{slug(study.name)}-*")):
        with suppress(InputError):  # a neighbour that is damaged, or of a later format
            if (record := StudyRecord.read(folder)) and request in record.budgets:
                say(f"study.budget={study.budget} keeps the size that it chose for {folder}.")
                return Size(**record.budgets[request])
    return None


def _largest_that_fits(spec: StudySpec, spec_at: Callable[[Size], StudySpec]) -> Size:
    study, deadline = spec.config, time.monotonic() + spec.config.budget_seconds
    if study.launcher == "slurm":
        raise InputError(
            "study.budget cannot time Slurm's nodes from here. Run it on one with study.launcher=local --dry-run, "
            "and give the keys that it prints instead."
        )

    def plan_at(size: Size) -> Plan:
        sized = spec_at(size)
        return plan_training(replace(sized, config=replace(sized.config, equal_time=False)))  # which is slow to plan

    def within_reach(size: Size, seconds: float) -> list[Size]:
        """The larger sizes that fit even if they take as long for each FLOP."""
        return [one for one in SIZES if size.cost < one.cost <= size.cost * (deadline - time.monotonic()) / seconds]

    say(f"Timing this machine for study.budget={study.budget}.")
    best, smallest = SIZES[0], plan_at(SIZES[0])
    if (seconds := likely_seconds(smallest)) > study.budget_seconds:
        raise InputError(
            f"study.budget={study.budget} is too short: the smallest size takes about {duration(seconds)} here. "
            "Allow more time, or compare fewer arms."
        )
    most_tokens = best.tokens / _passes(smallest)
    untried = [size for size in SIZES[1:] if size.tokens <= most_tokens]
    while untried and seconds * GROWTH**0.5 < deadline - time.monotonic():
        size = max([untried[0], *filter(untried.__contains__, within_reach(best, seconds))], key=SIZES.index)
        if (taken := likely_seconds(plan_at(size))) <= deadline - time.monotonic():
            best, seconds, untried = size, taken, untried[untried.index(size) + 1 :]
        else:
            untried = untried[: untried.index(size)]
    if (larger := within_reach(best, seconds)) and larger[-1].tokens > most_tokens:
        warn(
            f"This text is too short for the size that study.budget={study.budget} allows, so the study is smaller. "
            + _larger_text(larger[-1].tokens / most_tokens, smallest)
        )
    if not study.dry_run:  # which gives its own estimate
        say(f"The size chosen should take about {duration(seconds)}.")
    return best


def _passes(plan: Plan) -> float:
    """How often the longest arm reads its text."""
    return max(run.passes for run in runs_of(plan).values())


def _larger_text(factor: float, plan: Plan) -> str:
    """Names a text that is `factor` times as long as the study's."""
    tokens = max(runs_of(plan).values(), key=lambda run: run.passes).corpus.meta["tokens"]["train"]
    enough = f"{2 * factor * tokens:.0e}".replace("e+0", "e")
    return (
        f"That takes {amount(factor * tokens)} tokens, and the text has {amount(tokens)}. "
        f"Use a larger one in its place, such as data=fineweb_edu data.max_tokens={enough}."
    )


def show_next_step(plan: Plan, run_seconds: Mapping[str, float]) -> None:
    """`run_seconds` is how long each arm's steps took. A study of its own shape keeps that, and trains for longer."""
    study, shared = plan.study, plan.spec.shared
    if study.launcher == "slurm" or not has_study_file(plan.folder):
        return
    size = None if study.ladder or shared.init_from else size_of(shared)
    larger = size and next((one for one in SIZES if one.cost >= 0.85 * STEP_UP * size.cost), None)
    factor = SLOWDOWN if larger else STEP_UP
    seconds = study_seconds(plan, {name: factor * taken for name, taken in run_seconds.items()})
    if larger:
        seconds = 60 * math.ceil(seconds / 60)
        change = f"study.budget={seconds // 60}m"
    elif study.ladder:
        change = f"study.tokens_per_param={STEP_UP * study.tokens_per_param:g}"
    else:
        change = f"train.steps={STEP_UP * shared.train.steps}"
    arguments = [f"study={plan.folder / STUDY_FILE}", change, *[f"study.workers={study.workers}"] * bool(study.workers)]
    say_command(f"Next step, with {STEP_UP} times the compute in about {duration(seconds)} here", ["study", *arguments])
    if (passes := _passes(plan) * (larger.tokens / size.tokens if size and larger else STEP_UP)) > 1:
        say(_larger_text(passes, plan))
