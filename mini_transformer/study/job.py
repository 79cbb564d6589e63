"""One run of a study, as it is sent to a worker, whichever trainer makes it."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar, Protocol

from mini_transformer.analysis.search import PlannedRun
from mini_transformer.storage.folder import RunFolder
from mini_transformer.storage.reuse import WantedRun


class Task(WantedRun, Protocol):
    """What an arm does: `Training` with the built-in trainer, or another trainer's `Command`."""

    resumes: ClassVar[bool]  # whether a run that is stopped resumes from where it was

    @property
    def cost(self) -> int:
        """The cost of one run, in any unit."""

    @property
    def process_key(self) -> object:
        """Two runs may share a process only if this is equal."""

    @property
    def arm_key(self) -> str:
        """Its key without the LR and the seed."""

    def for_run(self, run: PlannedRun) -> "Task":
        """Returns the task with that LR and seed. The methods below are for such a task."""

    def is_done(self, folder: RunFolder) -> bool: ...

    def run(self, folder: RunFolder, threads: int | None, gpu: int | None) -> None:
        """Raises an error if the run fails."""

    def fraction_done(self, folder: RunFolder) -> float: ...

    def outcome(self, folder: RunFolder) -> str:
        """The result in words, once the run has ended."""


@dataclass(frozen=True)
class Job:
    run: PlannedRun
    task: Task
    folder: RunFolder

    def seconds_since_output(self) -> float:
        """Since anything was written to its folder."""
        with suppress(OSError, ValueError):
            return time.time() - max(path.stat().st_mtime for path in self.folder.path.iterdir())
        return math.inf

    def __str__(self) -> str:
        run = self.run
        details = filter(None, [run.stage, run.tuned, run.lr and f"lr {run.lr:g}", f"seed {run.seed}"])
        return f"{run.arm} ({', '.join(map(str, details))})"
