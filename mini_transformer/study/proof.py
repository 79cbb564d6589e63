"""Proves that another trainer still gives its stored results, by making one of each arm's runs again.

No list of files can say what a trainer depends on. So a change in its surroundings only decides whether to ask.
"""

import math
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from statistics import stdev
from typing import cast

from mini_transformer.analysis.search import PlannedRun
from mini_transformer.config.schema import digest
from mini_transformer.console import say
from mini_transformer.errors import InputError
from mini_transformer.migrate.records import FORMAT, read_json
from mini_transformer.storage.files import locked, to_json, write_atomic
from mini_transformer.storage.folder import RunFolder
from mini_transformer.study.arms import Arm
from mini_transformer.study.command import Command, filled_in
from mini_transformer.study.conduct import launcher_for
from mini_transformer.study.job import Job
from mini_transformer.study.ledger import entries_in
from mini_transformer.study.plan import Plan
from mini_transformer.study.surroundings import PROVED, Listing, edited, surroundings

# A trainer that is not deterministic agrees with its stored result if it is within both of these.
SEED_SDS, REPEAT_GAPS = 3, 8


@contextmanager
def proved(plan: Plan) -> Iterator[None]:
    """Within it, the plan finds only those stored runs that the trainer would still make."""
    before = _surroundings(plan)
    unproved = _take_generations(plan, before)
    if plan.study.dry_run:
        if names := [arm.name for arm in unproved if _stored(plan, arm)]:
            say(f"The trainer may have changed, so one stored run would be made again for each of {', '.join(names)}.")
        yield
        return
    _retire_stale(plan, unproved, before)
    try:
        yield
    finally:
        after = _surroundings(plan)
        if not (edits := edited(before, after)):
            _remember(plan, after)
    if edits and (stale := _retire_stale(plan, plan.arms, after)):
        raise InputError(
            f"{edits[0]} was edited during the study, and the results of {', '.join(stale)} changed with it. "
            "Repeat the command, which trains those again."
        )


def _command(plan: Plan, arm: Arm) -> Command:
    return cast(Command, plan.tasks[arm])


def _surroundings(plan: Plan) -> Listing:
    commands = [filled_in(_command(plan, arm).words, PlannedRun(arm.name, "", 0, 0)) for arm in plan.arms]
    return surroundings(commands, _command(plan, plan.arms[0]).cwd)


def _key(plan: Plan, arm: Arm) -> str:
    command = _command(plan, arm)
    return digest(arm.name, command.words, command.pattern.pattern, command.cwd, [f.digest for f in command.files])


def _take_generations(plan: Plan, listing: Listing) -> list[Arm]:
    """Gives each arm the latest generation that any study of the family knows. Returns those that need a proof."""
    records = [read_json(home / PROVED)["arms"] for home in plan.ledger.family if (home / PROVED).exists()]
    unproved, now = [], digest(sorted(listing.items()))
    for arm in plan.arms:
        known = [record[_key(plan, arm)] for record in records if _key(plan, arm) in record]
        generation = max((entry["generation"] for entry in known), default=0)
        plan.tasks[arm] = replace(_command(plan, arm), generation=generation)
        if {"generation": generation, "surroundings": now} not in known:
            unproved.append(arm)
    return unproved


def _remember(plan: Plan, listing: Listing) -> None:
    path, now = plan.folder / PROVED, digest(sorted(listing.items()))
    arms = read_json(path)["arms"] if path.exists() else {}
    arms |= {_key(plan, arm): {"generation": _command(plan, arm).generation, "surroundings": now} for arm in plan.arms}
    write_atomic(path, to_json({"format": FORMAT, "arms": arms}, 1))


def _stored(plan: Plan, arm: Arm) -> dict[PlannedRun, float]:
    """The arm's results, the earliest first. A run that diverged has an infinite one."""
    results = {}
    for entry in (entry for home in plan.ledger.family for entry in entries_in(home)):
        for run in entry.record.runs:
            planned = PlannedRun(run.variant, run.stage, run.lr, run.seed)
            if run.variant == arm.name and (folder := plan.ledger.find(plan.task(planned))):
                results[planned] = _result(folder)
    return results


def _result(folder: RunFolder) -> float:
    result = folder.result
    return math.inf if result is None or result.val_loss is None else result.val_loss


def _retire_stale(plan: Plan, arms: list[Arm], listing: Listing) -> list[str]:
    """An arm that fails its proof begins a new generation. Its old runs stay on disk, and are no longer found."""
    with locked(plan.folder):
        stale = _disagreeing(plan, {arm: results for arm in arms if (results := _stored(plan, arm))})
        for arm in stale:
            say(f"{arm.name} no longer gives its stored result, so its runs are not reused.", "yellow")
            plan.tasks[arm] = replace(_command(plan, arm), generation=time.time_ns())
        _remember(plan, listing)
    return [arm.name for arm in stale]


def _disagreeing(plan: Plan, stored: dict[Arm, dict[PlannedRun, float]]) -> list[Arm]:
    if not stored:
        return []
    say("The trainer may have changed, so one stored run of each arm is made again.")
    runs = {arm: min(results, key=lambda run: math.isinf(results[run])) for arm, results in stored.items()}
    first = _made_again(plan, runs)
    misses = {arm: abs(first[arm] - stored[arm][run]) for arm, run in runs.items() if first[arm] != stored[arm][run]}
    # Only a second repeat can tell a trainer that has changed from one that is not deterministic.
    near = [arm for arm, miss in misses.items() if miss < SEED_SDS * _seed_sd(stored[arm])]
    second = _made_again(plan, {arm: runs[arm] for arm in near})
    noise = {arm: abs(first[arm] - second[arm]) for arm in near if math.isfinite(second[arm])}
    return [arm for arm, miss in misses.items() if miss > REPEAT_GAPS * noise.get(arm, 0)]


def _seed_sd(results: dict[PlannedRun, float]) -> float:
    judged = {run: value for run, value in results.items() if run.stage == "confirm" and math.isfinite(value)}
    values = [value for run, value in judged.items() if run.lr == next(iter(judged)).lr]
    return stdev(values) if len(values) > 1 else math.inf


def _made_again(plan: Plan, runs: dict[Arm, PlannedRun]) -> dict[Arm, float]:
    folder = plan.folder.absolute() / "runs" / ".proof"
    shutil.rmtree(folder, ignore_errors=True)
    jobs = {arm: Job(run, plan.task(run), RunFolder(folder / str(i))) for i, (arm, run) in enumerate(runs.items())}
    with launcher_for(plan) as launcher:
        for outcomes, _ in launcher.run(list(jobs.values())):
            for job, ended in outcomes:
                if ended.error:
                    raise InputError(f"The stored result of {job} cannot be proved: {ended.error}")
    results = {arm: _result(job.folder) for arm, job in jobs.items()}
    shutil.rmtree(folder, ignore_errors=True)
    return results
