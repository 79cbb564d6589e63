"""A study's plan: each arm's task, and the design that says which runs to make. Nothing here imports torch."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from mini_transformer.analysis.design import Design, DesignArm
from mini_transformer.analysis.outcomes import for_design
from mini_transformer.analysis.search import EXTEND, PlannedRun, Search
from mini_transformer.analysis.verdicts import look_counts
from mini_transformer.config.schema import Settings, digest
from mini_transformer.storage.code import Code
from mini_transformer.storage.folder import RunFolder
from mini_transformer.storage.records import Place, Score, StudyRecord, StudyRun
from mini_transformer.study.arms import Arm
from mini_transformer.study.job import Job, Task
from mini_transformer.study.ledger import Ledger
from mini_transformer.study.spec import StudySpec
from mini_transformer.study.workers import Share


@dataclass
class Plan:
    spec: StudySpec
    tasks: dict[Arm, Task]
    ledger: Ledger
    share: Share
    notes: list[str]
    facts: Settings  # the fields of study.json that depend on the trainer
    metric: Score = Score()
    split: str = "test"
    timing_errors: dict[str, float] = field(default_factory=dict)
    codes: list[Code] = field(default_factory=list)  # all of the user's code that it runs
    texts: list[str] = field(default_factory=list)  # the fingerprints of the tokens that its arms train on
    # From an arm's best combination of study.tune and all of its combinations, those a step further.
    beyond: Callable[..., Iterator[tuple[Arm, Task]]] | None = None

    def __post_init__(self) -> None:
        self.study, self.folder, self.arms = self.spec.config, self.ledger.folder, list(self.tasks)
        self.tuning = "bracket"  # the search that chooses the LRs
        self.extend = EXTEND if self.study.extend is None else self.study.extend
        self._beyond: dict[tuple[str, str], list[str]] = {}
        looks = look_counts(self.study.seeds, self.study.max_seeds)
        arms = {arm.name: arm for arm in self.arms}.values()
        self.design = Design(
            list(map(self._design_arm, arms)),
            looks,
            self.study.margin,
            self.spec.shared.seed,
            all_pairs=self.study.pairs == "all",
            counts=self.metric.is_count,
        )
        if self.study.tune:
            self.stored_results()  # which adds the combinations that a stored search went on to

    def _design_arm(self, arm: Arm) -> DesignArm:
        below = self._below(arm)
        return DesignArm(
            arm.name,
            f"{self.study.baseline} {arm.cell}".strip(),
            Search(self._grids(arm), self.extend, partial(self._combinations_beyond, arm.name)),
            below[-1] if below else None,
            carries_lr=len(below) >= (self.study.tune_rungs or math.inf),
            timing_error=self.timing_errors.get(arm.name, 0.0),
        )

    def _grids(self, arm: Arm) -> dict[str, list[float]]:
        return {other.tuned: other.lrs for other in self.arms if other.name == arm.name}

    def _below(self, arm: Arm) -> list[str]:
        """The same arm on the lower rungs of a ladder, or in the cell that this one checks."""
        names = list(dict.fromkeys(other.name for other in self.arms if other.label == arm.label))
        earlier = names[: names.index(arm.name)]
        if self.study.checks:
            return earlier[:1]
        return earlier if self.study.ladder else []

    def _combinations_beyond(self, name: str, tuned: str) -> list[str]:
        """Those a step past the edges of study.tune at which `tuned` lies. They join `tasks`."""
        if not self.beyond:
            return []
        if (name, tuned) not in self._beyond:
            known, best = [arm for arm in self.tasks if arm.name == name], self._arm(name, tuned)
            found = dict(self.beyond(best, self.tasks[best], known))
            self.tasks |= found
            self._beyond[name, tuned] = [arm.tuned for arm in found]
        return self._beyond[name, tuned]

    def _arm(self, name: str, tuned: str) -> Arm:
        return next(arm for arm in self.tasks if (arm.name, arm.tuned) == (name, tuned))

    def task(self, run: PlannedRun) -> Task:
        return self.tasks[self._arm(run.arm, run.tuned)].for_run(run)

    def job(self, run: PlannedRun) -> Job:
        task = self.task(run)
        return Job(run, task, self.ledger.folder_for(task))

    def find_arm(self, run: StudyRun, study_folder: Path, under_any_name: bool = False) -> str | None:
        """The arm of this study that would make a stored run, if it came to that LR and seed."""
        folder = RunFolder(study_folder / run.run_dir)
        for arm, task in self.tasks.items():
            may_be = under_any_name or (arm.name, arm.tuned) == (run.variant, run.tuned)
            if may_be and task.for_run(PlannedRun(arm.name, run.stage, run.lr, run.seed, arm.tuned)).made(folder):
                return arm.name
        return None

    def result(self, run: PlannedRun, folder: RunFolder) -> float:
        return for_design(folder, run.stage, self.split, self.metric)

    def stored_results(self) -> dict[PlannedRun, float]:
        """Follows the design as far as the runs that have ended take it."""
        results: dict[PlannedRun, float] = {}
        while runs := self.design.next_runs(results):
            stored = {run: folder for run in runs if (folder := self.ledger.find(self.task(run))) and folder.ended}
            results |= {run: self.result(run, folder) for run, folder in stored.items()}
            if len(stored) < len(runs):
                break
        return results

    def record(self) -> StudyRecord:
        """Without its runs."""
        design, arms = self.design, {arm.name: arm for arm in self.arms}
        return StudyRecord(
            name=self.study.name,
            baseline=str(self.study.baseline),
            seeds=self.study.seeds,
            arms=list(arms),
            runs=[],
            places={name: Place(arm.label, arm.cell) for name, arm in arms.items() if arm.cell},
            looks=design.looks,
            margin=design.margin,
            ladder=bool(self.study.ladder),
            checks=bool(self.study.checks),
            all_pairs=design.all_pairs,
            lr_search={arm.name: self._search_digest(arms[arm.name], arm.carries_lr) for arm in design.arms},
            carried_lr=[arm.name for arm in design.arms if arm.carries_lr],
            tuning=self.tuning,
            replicate_from=design.replicate_from,
            notes=list(dict.fromkeys(self.notes)),
            metric=self.metric,
            timing_errors={arm.name: arm.timing_error for arm in design.arms if arm.timing_error},
            further_looks={arm.name: arm.further_looks for arm in design.arms if arm.further_looks},
            **self.facts,
        )

    def _search_digest(self, arm: Arm, carries_lr: bool) -> str:
        """Stored studies hold these, so an arm must keep the digest that it has."""
        grids = self._grids(arm)
        lrs = [arm.config.optim.lr] if carries_lr else grids.get("", grids)
        rung = [] if self.spec.has_commands else [len(self._below(arm))]
        return digest(lrs, self.extend, self.design.tuning_seed, *rung)
