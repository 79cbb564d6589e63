"""A study of another trainer: its command line, its result, its folder and its plan. Nothing here imports torch."""

import glob
import math
import os
import re
import shlex
import shutil
import uuid
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import ClassVar

from mini_transformer.config.schema import digest
from mini_transformer.console import say, show_table, warn
from mini_transformer.errors import Crashed, InputError
from mini_transformer.stats.search import PlannedRun
from mini_transformer.storage.files import file_hash, locked, slug, write_record
from mini_transformer.storage.folder import FAILURE, OUTPUT, RunFolder
from mini_transformer.storage.records import Score
from mini_transformer.study.arms import ArmConfig
from mini_transformer.study.output import compile_pattern, is_maximised, last_number, result_name, run_logged
from mini_transformer.study.plan import Plan
from mini_transformer.study.spec import StudySpec
from mini_transformer.study.store import Store
from mini_transformer.study.workers import Share, Task

PLACEHOLDER = re.compile(r"\{(variant|lr|seed)\}")
SHELL_SYNTAX = re.compile(r"\|\|?|&&?|;|\d?[<>]+(&\d)?")
LINES_SHOWN = 10
NO_LR = 0.0  # for a command without {lr}


def split_command(command: object) -> list[str]:
    """Splits a command as a shell would. No shell runs it, so a placeholder stays within its argument."""
    try:
        words = list(map(str, command)) if isinstance(command, list) else _shell_words(str(command))
    except ValueError as error:
        raise InputError(f"Cannot split the command `{command}`: {error}.") from None
    if not words:
        raise InputError("The command is empty. Give one such as: python train.py --lr {lr} --seed {seed}")
    if isinstance(command, str) and (any(map(SHELL_SYNTAX.fullmatch, words)) or re.match(r"\w+=", words[0])):
        raise InputError(f"The command `{command}` needs a shell, and gets none. Put it in a script, and name that.")
    if near := re.search(r"(?i)\{\s*(variants?|lr|seeds?)\s*(:[^{}]*)?\}", PLACEHOLDER.sub("", " ".join(words))):
        raise InputError(f"{near[0]} is not a placeholder. Write {{variant}}, {{lr}} or {{seed}}.")
    return words


def _shell_words(text: str) -> list[str]:
    """A backslash is text, as in a Windows path, unless it comes before a space or a quote."""
    hidden = re.sub(r"""\\(?![\s'"])""", "\0", text)
    return [word.replace("\0", "\\") for word in shlex.split(hidden)]


def filled_in(words: list[str], run: PlannedRun) -> list[str]:
    values = {"variant": run.arm, "lr": repr(run.lr), "seed": str(run.seed)}
    return [PLACEHOLDER.sub(lambda found: values[found[1]], word) for word in words]


@dataclass(frozen=True)
class WatchedFile:
    path: str
    digest: str
    stamp: tuple[int, int]

    @classmethod
    def of(cls, path: str) -> "WatchedFile":
        return cls(path, file_hash(Path(path))[:16], _stamp(path))

    @property
    def has_changed(self) -> bool:
        if not os.path.isfile(self.path):
            return True
        return _stamp(self.path) != self.stamp and file_hash(Path(self.path))[:16] != self.digest


def _stamp(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class Command:
    resumes: ClassVar[bool] = False
    words: list[str]
    pattern: re.Pattern[str]
    files: list[WatchedFile]  # that it names, or study.files lists
    listed: list[str]  # the paths of the latter
    cwd: str
    prefix: str  # the arm's name, and then the run's LR and seed
    cost: int = 1
    process_key: object = None

    def for_run(self, run: PlannedRun) -> "Command":
        return replace(self, words=filled_in(self.words, run), prefix=f"{slug(run.arm)}-lr{run.lr:g}-s{run.seed}")

    @property
    def key(self) -> str:
        return digest(self.words, self._reading)

    @property
    def arm_key(self) -> str:
        return digest([word.replace("{variant}", self.prefix) for word in self.words], self.cwd)

    @property
    def code_hash(self) -> str:
        return digest(self._digests)

    @property
    def _reading(self) -> list[str]:
        """What decides the result beside the command's words and its files."""
        return [self.pattern.pattern, self.cwd]

    @property
    def _digests(self) -> dict[str, str]:
        return {file.path: file.digest for file in self.files}

    def differences(self, folder: RunFolder) -> list[str]:
        about = folder.about
        is_same = about.get("command") == self.words and about["reading"] in (None, self._reading)
        return [] if is_same else ["it has another command, pattern or working folder"]

    def code_change(self, folder: RunFolder) -> str | None:
        """A named file that did not exist when the run was made does not count, since it may be the run's output."""
        about = folder.about
        if about["reading"] is None:
            return "an earlier release of mini-transformer made it"
        edited = [
            path for path in [*about["files"], *self.listed] if about["files"].get(path) != self._digests.get(path)
        ]
        return f"{edited[0]} has changed" if edited else None

    def is_done(self, folder: RunFolder) -> bool:
        return folder.ended

    def run(self, folder: RunFolder, threads: int | None, gpu: int | None) -> None:
        with locked(folder.path, wait=True):
            if folder.ended:
                return
            (folder.path / FAILURE).unlink(missing_ok=True)
            about = {"id": uuid.uuid4().hex[:12], "command": self.words, "reading": self._reading}
            write_record(folder.path / "run.json", about | {"files": self._digests})
            value = self._measure(folder.path / OUTPUT)
            if not math.isfinite(value):
                warn(f"`{shlex.join(self.words)}` gave {value}. {_end_of(folder.path / OUTPUT)}")
            result = {"status": "finished" if math.isfinite(value) else "diverged", "val_loss": value}
            write_record(folder.path / "result.json", {**result, "test_loss": value, "events": {}})

    def _measure(self, log: Path) -> float:
        self._require_same_files()
        if status := run_logged(self.words, self.cwd, log):
            was_killed = not 0 < status <= 128  # a shell gives 128 plus the signal's number
            failure = f"its command ended with status {status}.\n  {_end_of(log)}"
            raise InputError(failure) if was_killed else Crashed(failure)
        self._require_same_files()
        try:
            return last_number(self.pattern, log.read_text("utf-8", "replace"))[0]
        except ValueError as error:
            raise Crashed(f"{error}.\n  {_end_of(log)}") from None

    def _require_same_files(self) -> None:
        for file in self.files:
            if file.has_changed:
                raise InputError(
                    f"{file.path} has changed since the study began. If it is an output, put {{seed}} in its name."
                )

    def fraction_done(self, folder: RunFolder) -> float:
        return 0.0

    def outcome(self, folder: RunFolder) -> str:
        result = folder.result
        return "diverged" if result is None or result.val_loss is None else f"{result.val_loss:.6g}"


def _end_of(log: Path) -> str:
    lines = log.read_text("utf-8", "replace").rstrip().splitlines()[-LINES_SHOWN:]
    shown = "".join(f"\n    {line[:300]}" for line in lines)
    return f"Its output, in {log}, ends:{shown}" if lines else "It printed nothing."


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
