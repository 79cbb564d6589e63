"""One run of another trainer: its command line, its process, and its folder."""

import math
import os
import re
import shlex
import subprocess
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import psutil

from mini_transformer.analysis.search import Run
from mini_transformer.config.formats import FORMAT
from mini_transformer.console import warn
from mini_transformer.errors import InputError, Interrupted
from mini_transformer.reading.pattern import last_number
from mini_transformer.signals import on_stop_signal
from mini_transformer.storage.files import file_hash, locked, to_json, write_atomic
from mini_transformer.storage.folder import FAILURE
from mini_transformer.study.base import BaseJob

PLACEHOLDER = re.compile(r"\{(variant|lr|seed)\}")
SHELL_SYNTAX = re.compile(r"\|\|?|&&?|;|\d?[<>]+(&\d)?")
OUTPUT = "output.log"
SECONDS_TO_END, LINES_SHOWN = 10, 10


def split_command(command: object) -> list[str]:
    """As a shell would split it. No shell runs it, so a placeholder stays within its argument."""
    try:
        words = list(map(str, command)) if isinstance(command, list) else shlex.split(str(command))
    except ValueError as error:
        raise InputError(f"Cannot split the command `{command}`: {error}.") from None
    if not words:
        raise InputError("The command is empty. Give one such as: python train.py --lr {lr} --seed {seed}")
    if isinstance(command, str) and (any(map(SHELL_SYNTAX.fullmatch, words)) or re.match(r"\w+=", words[0])):
        raise InputError(f"The command `{command}` needs a shell, and gets none. Put it in a script, and name that.")
    if near := re.search(r"(?i)\{\s*(variants?|lr|seeds?)\s*(:[^{}]*)?\}", PLACEHOLDER.sub("", " ".join(words))):
        raise InputError(f"{near[0]} is not a placeholder. Write {{variant}}, {{lr}} or {{seed}}.")
    return words


def filled_in(words: list[str], run: Run) -> list[str]:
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
class CommandJob(BaseJob):
    arguments: list[str]
    pattern: re.Pattern[str]
    files: list[WatchedFile]

    def carry_out(self, threads: int | None, gpu: int | None) -> None:
        path = self.folder.path
        with locked(path, wait=True):
            if self.is_done():
                return
            (path / FAILURE).unlink(missing_ok=True)
            self._require_same_files()
            files = {file.path: file.digest for file in self.files}
            about = {"format": FORMAT, "id": uuid.uuid4().hex[:12], "command": self.arguments, "files": files}
            write_atomic(path / "run.json", to_json(about, 2))
            if status := self._run():
                self._fail(f"its command ended with status {status}")
            self._require_same_files()
            try:
                value, _ = last_number(self.pattern, self._output())
            except ValueError as error:
                self._fail(str(error))
            if not math.isfinite(value):
                warn(f"{self} gave {value}. {self._end_of_output()}")
            ending = "finished" if math.isfinite(value) else "diverged"
            result = {"format": FORMAT, "status": ending, "val_loss": value, "test_loss": value, "events": {}}
            write_atomic(path / "result.json", to_json(result, 2))

    def _run(self) -> int:
        def stop(signum: int) -> None:
            raise Interrupted(signum)

        with (self.folder.path / OUTPUT).open("wb") as log, on_stop_signal(stop):
            try:
                process = psutil.Popen(self.arguments, stdin=subprocess.DEVNULL, stdout=log, stderr=subprocess.STDOUT)
            except OSError as error:
                raise InputError(f"Cannot run {self.arguments[0]}: {error.strerror}.") from None
            try:
                return int(process.wait())
            except Interrupted:
                with on_stop_signal(lambda _: None):
                    _end_with_children(process)
                raise

    def _require_same_files(self) -> None:
        for file in self.files:
            if file.has_changed:
                raise InputError(
                    f"{file.path} has changed since the study began. If it is an output, put {{seed}} in its name."
                )

    def _output(self) -> str:
        return (self.folder.path / OUTPUT).read_text("utf-8", "replace")

    def _end_of_output(self) -> str:
        lines = self._output().rstrip().splitlines()[-LINES_SHOWN:]
        shown = "".join(f"\n    {line[:300]}" for line in lines)
        return f"Its output, in {self.folder.path / OUTPUT}, ends:{shown}" if lines else "It printed nothing."

    def _fail(self, cause: str) -> NoReturn:
        raise InputError(f"{cause}.\n  {self._end_of_output()}")

    def record_failure(self, reason: str) -> None:
        with suppress(InputError):
            write_atomic(self.folder.path / FAILURE, reason + "\n")

    def outcome(self) -> str:
        result = self.folder.result
        return "diverged" if result is None or result.val_loss is None else f"{result.val_loss:.6g}"


def _end_with_children(process: psutil.Process) -> None:
    family = [process]
    with suppress(psutil.Error):
        family += process.children(recursive=True)
    for end in psutil.Process.terminate, psutil.Process.kill:
        for member in family:
            with suppress(psutil.Error):
                end(member)
        _, family = psutil.wait_procs(family, SECONDS_TO_END if end is psutil.Process.terminate else 0)
