"""What `conduct` needs of a study, whichever trainer makes its runs."""

import math
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mini_transformer.analysis.design import Design
from mini_transformer.analysis.outcomes import for_design
from mini_transformer.analysis.search import EXTEND, Run
from mini_transformer.storage.folder import RunFolder
from mini_transformer.storage.records import Score, StudyRecord, StudyRun
from mini_transformer.study.spec import Spec

NOTHING_LEFT = "No run needs training."


class Share(NamedTuple):
    """How the runs share this machine."""

    workers: int = 1
    threads: int = 1  # for each run. It decides the rounding, so all runs get the same.
    gpus: int = 0  # that the workers are spread over
    preload: tuple[str, ...] = ()  # modules to import once, for all workers


@dataclass(frozen=True)
class BaseJob(ABC):
    """One run, as it is sent to a worker."""

    run: Run
    folder: RunFolder

    @abstractmethod
    def carry_out(self, threads: int | None, gpu: int | None) -> None:
        """Raises an error if the run fails."""

    def is_done(self) -> bool:
        return self.folder.status in ("finished", "diverged")

    def fraction_done(self) -> float:
        return 0.0

    def seconds_since_output(self) -> float:
        """Since anything was written to its folder."""
        with suppress(OSError, ValueError):
            return time.time() - max(path.stat().st_mtime for path in self.folder.path.iterdir())
        return math.inf

    def record_failure(self, reason: str) -> None:
        self.folder.record_failure(reason)

    @abstractmethod
    def outcome(self) -> str:
        """In words, once it has ended."""

    def __str__(self) -> str:
        run = self.run
        details = filter(None, [run.stage, run.tuned, run.lr and f"lr {run.lr:g}", f"seed {run.seed}"])
        return f"{run.arm} ({', '.join(map(str, details))})"


class BasePlan(ABC):
    design: Design
    folder: Path
    share: Share
    relatives: list[Path]  # the folders of the studies whose runs it may copy

    def __init__(self, spec: Spec) -> None:
        self.spec, self.study, self.notes = spec, spec.config, list(spec.notes)
        self.metric, self.split = Score(), "test"
        self.tuning = "bracket"  # unless it goes on with the LRs that an earlier kind of search chose
        self.extend = EXTEND if spec.config.extend is None else spec.config.extend
        self.fingerprints: list[str] = []  # of the tokens that its arms train on

    @abstractmethod
    def job(self, run: Run) -> BaseJob: ...

    @abstractmethod
    def stored(self, run: Run) -> RunFolder | None:
        """In this study's folder, or else, if it has ended, in a relative's."""

    @abstractmethod
    def arm_that_makes(self, run: StudyRun, study_folder: Path, under_any_name: bool = False) -> str | None:
        """The arm of this study that would make a stored run, if it came to that LR and seed."""

    @abstractmethod
    def record(self) -> StudyRecord:
        """Without its runs."""

    def _record_of_design(self) -> StudyRecord:
        """The part that does not depend on the trainer."""
        design = self.design
        return StudyRecord(
            name=self.study.name,
            baseline=str(self.study.baseline),
            seeds=self.study.seeds,
            arms=[arm.name for arm in design.arms],
            runs=[],
            looks=design.looks,
            margin=design.margin,
            carried_lr=[arm.name for arm in design.arms if arm.carries_lr],
            tuning=self.tuning,
            replicate_from=design.replicate_from,
            notes=list(dict.fromkeys(self.notes)),
            metric=self.metric,
            timing_errors={arm.name: arm.timing_error for arm in design.arms if arm.timing_error},
            further_looks={arm.name: arm.further_looks for arm in design.arms if arm.further_looks},
        )

    def cost(self, arm: str) -> int:
        """Of one run, in any unit."""
        return 1

    def result(self, run: Run, folder: RunFolder) -> float:
        return for_design(folder, run.stage, self.split, self.metric)

    def summary(self, is_finished: bool) -> str:
        """The number of runs, and how many need training. It follows the design as far as stored runs take it."""
        design = self.design
        where = f"{self.share.workers} at a time" if self.study.launcher == "local" else "through submitit"
        least, most = sum(map(design.least_runs, design.arms)), sum(map(design.most_runs, design.arms))
        further = f" and up to {most - least} more for longer searches and undecided arms," if most > least else ""
        fresh = f" Winners are repeated from seed {design.replicate_from}." if design.replicate_from else ""
        left = NOTHING_LEFT if is_finished else self._work_left(least)
        return (
            f"Plan: {least} runs,{further} {where}. Baseline: {self.study.baseline}. "
            f"Seeds: {', then '.join(map(str, design.looks))}.{fresh} Folder: {self.folder}\n{left}"
        )

    def stored_results(self) -> dict[Run, float]:
        """Follows the design as far as the runs that have ended take it."""
        results: dict[Run, float] = {}
        while runs := self.design.next_runs(results):
            stored = {run: folder for run in runs if (folder := self.stored(run)) and folder.ended}
            results |= {run: self.result(run, folder) for run, folder in stored.items()}
            if len(stored) < len(runs):
                break
        return results

    def _work_left(self, least: int) -> str:
        results = self.stored_results()
        if runs := self.design.next_runs(results):
            left = max(least - len(results), len(runs))
            need = "1 run needs" if left == 1 else f"{left} runs need"
            return f"At least {need} training. Already trained: {len(results)}."
        if any(map(math.isnan, results.values())):
            return f"Already trained: {len(results)}. What more needs training depends on scores still to be measured."
        return NOTHING_LEFT
