"""The plan for another trainer's commands. Nothing here imports torch."""

import glob
import os
import shlex
import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path

from mini_transformer.analysis.search import PlannedRun
from mini_transformer.config.schema import digest
from mini_transformer.console import say, show_table, warn
from mini_transformer.errors import InputError
from mini_transformer.reading.pattern import compile_pattern, is_maximised, result_name
from mini_transformer.storage.files import slug
from mini_transformer.storage.records import Score
from mini_transformer.study.arms import ArmConfig
from mini_transformer.study.command import Command, WatchedFile, filled_in, split_command
from mini_transformer.study.job import Task
from mini_transformer.study.plan import Plan
from mini_transformer.study.spec import StudySpec
from mini_transformer.study.store import Store
from mini_transformer.study.workers import Share

NO_LR = 0.0  # for a command without {lr}


def plan_commands(spec: StudySpec) -> Plan:
    study, notes = spec.config, list(spec.notes)
    if not study.pattern:
        raise InputError("study.command needs study.pattern, which finds the result, such as 'val loss (\\S+)'.")
    pattern = compile_pattern(study.pattern, "study.pattern")
    how_to_say = "set study.higher_is_better to true or false"
    higher = is_maximised(result_name(study.pattern), study.higher_is_better, how_to_say)
    cwd = os.path.expanduser(study.cwd or "")
    if cwd and not os.path.isdir(cwd):
        raise InputError(f"study.cwd={cwd} is not a folder. Check the path.")
    watch, listed = cache(WatchedFile.of), _listed_files(study.files, cwd)
    tasks: dict[ArmConfig, Task] = {}
    commands = {arm.name: split_command(arm.own["command"]) for arm in spec.arms}
    for arm in spec.arms:
        words = commands[arm.name]
        program = os.path.join(cwd, words[0]) if os.sep in words[0] else words[0]
        if study.launcher != "slurm" and "{" not in words[0] and not shutil.which(program):
            raise InputError(f"Cannot run {words[0]}: there is no such program here, or it is not executable.")
        same = [other.name for other in spec.arms if other.own == arm.own]
        if len(same) > 1 and not any("{variant}" in word for word in words):
            notes.append(f"{' and '.join(same)} have the same command, since it has no {{variant}}.")
        files = [watch(path) for path in dict.fromkeys([*_named_files(words, arm.name, cwd), *listed])]
        lrs = _lrs(spec, arm) if any("{lr}" in word for word in words) else [NO_LR]
        tasks[replace(arm, lrs=lrs)] = Command(words, pattern, files, listed, cwd, arm.name)
    if study.lrs and all(arm.lrs == [NO_LR] for arm in tasks):
        raise InputError("study.lrs would have no effect, since no command has {lr}. Add it, or remove study.lrs.")

    name = f"{slug(study.name)}-{digest(study.command, study.pattern, spec.shared.seed, *filter(None, [cwd]))[:8]}"
    share = Share(study.workers or 1)  # how much of the machine another trainer takes is not known
    store = Store(study.dir, name, list(commands))
    return Plan(spec, tasks, store, share, notes, {"commands": commands}, Score(higher_is_better=higher))


def _named_files(words: list[str], arm: str, cwd: str) -> list[str]:
    """A name with {lr} or {seed} in it is taken for an output."""
    fixed = [word for word in words if "{lr}" not in word and "{seed}" not in word]
    fixed = filled_in(fixed, PlannedRun(arm, "", NO_LR, 0))
    paths = [os.path.join(cwd, part) for word in fixed for part in (word, word.partition("=")[2])]
    return list(filter(os.path.isfile, paths))


def _lrs(spec: StudySpec, arm: ArmConfig) -> list[float]:
    lr = arm.own.get("optim.lr", spec.settings.get("optim.lr"))
    if lr is not None and not (isinstance(lr, int | float) and 0 < lr < float("inf")):
        raise InputError(f"optim.lr={lr} must be a number above 0.")
    if lr is None and spec.config.lrs is None:
        raise InputError("The command has {lr}, so give the rates to start from, such as study.lrs=[1e-3,2e-3,4e-3].")
    return arm.starting_lrs(float(lr or 0), spec.config.lrs)


def show_commands(plan: Plan) -> None:
    rows = [
        (arm.name, shlex.join(task.words), " ".join(f"{lr:g}" for lr in arm.lrs if lr), str(len(task.files)))
        for arm, task in plan.tasks.items()
        if isinstance(task, Command)
    ]
    show_table(("Arm", "Command", "LRs", "Files watched"), rows)
    say(plan.summary())
    for note in dict.fromkeys(plan.notes):
        warn(note)


def _listed_files(patterns: list[str], cwd: str) -> list[str]:
    found = []
    for pattern in map(os.path.expanduser, patterns):
        is_literal = os.path.exists(os.path.join(cwd, pattern))
        paths = [pattern] if is_literal else sorted(glob.glob(pattern, root_dir=cwd or None, recursive=True))
        for path in (Path(cwd, path) for path in paths):
            inside = [file for file in sorted(path.rglob("*")) if "__pycache__" not in file.parts]
            found += [str(file) for file in (path, *inside) if file.is_file()]
        if not paths:
            raise InputError(f"study.files lists '{pattern}', which matches no file. Check the path.")
    return found
