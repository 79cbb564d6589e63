"""One run of another trainer: its command line, its result, and its folder."""

import math
import os
import re
import shlex
import uuid
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from mini_transformer.analysis.search import PlannedRun
from mini_transformer.config.schema import digest
from mini_transformer.console import warn
from mini_transformer.errors import InputError
from mini_transformer.reading.pattern import last_number
from mini_transformer.storage.files import file_hash, locked, slug
from mini_transformer.storage.folder import FAILURE, OUTPUT, RunFolder
from mini_transformer.study.processes import run_logged

PLACEHOLDER = re.compile(r"\{(variant|lr|seed)\}")
SHELL_SYNTAX = re.compile(r"\|\|?|&&?|;|\d?[<>]+(&\d)?")
LINES_SHOWN = 10


def split_command(command: object) -> list[str]:
    """As a shell would split it. No shell runs it, so a placeholder stays within its argument."""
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
            folder.write_record("run.json", about | {"files": self._digests})
            value = self._measure(folder.path / OUTPUT)
            if not math.isfinite(value):
                warn(f"`{shlex.join(self.words)}` gave {value}. {_end_of(folder.path / OUTPUT)}")
            ending = "finished" if math.isfinite(value) else "diverged"
            folder.write_record("result.json", {"status": ending, "val_loss": value, "test_loss": value, "events": {}})

    def _measure(self, log: Path) -> float:
        self._require_same_files()
        if status := run_logged(self.words, self.cwd, log):
            raise InputError(f"its command ended with status {status}.\n  {_end_of(log)}")
        self._require_same_files()
        try:
            return last_number(self.pattern, log.read_text("utf-8", "replace"))[0]
        except ValueError as error:
            raise InputError(f"{error}.\n  {_end_of(log)}") from None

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
