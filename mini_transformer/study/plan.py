"""A study's plan: each arm's task, and the design that says which runs to make. Nothing here imports torch."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from mini_transformer.config.schema import Settings
from mini_transformer.stats.arm import Arm
from mini_transformer.stats.design import Design
from mini_transformer.stats.search import EXTEND, FAILED, PlannedRun, Results, Search, cliffs
from mini_transformer.stats.verdicts import look_counts
from mini_transformer.storage.code import Code
from mini_transformer.storage.folder import RunFolder
from mini_transformer.storage.records import Score
from mini_transformer.study.arms import HALF_LR, ArmConfig
from mini_transformer.study.records import Place, StudyRecord, for_design
from mini_transformer.study.spec import StudySpec
from mini_transformer.study.store import Store
from mini_transformer.study.workers import Job, Share, Task


@dataclass
class Plan:
    spec: StudySpec
    tasks: dict[ArmConfig, Task]
    store: Store
    share: Share
    notes: list[str]
    facts: Settings  # the fields of study.json that depend on the trainer
    metric: Score = Score()
    split: str = "test"
    timing_errors: dict[str, float] = field(default_factory=dict)
    gains: dict[str, list[float]] = field(default_factory=dict)  # to try beside 1, for the arms that they can change
    codes: list[Code] = field(default_factory=list)  # all of the user's code that it runs
    texts: list[str] = field(default_factory=list)  # the fingerprints of the tokens that its arms train on
    # From an arm's best combination of study.tune and all of its combinations, those a step further.
    beyond: Callable[..., Iterator[tuple[ArmConfig, Task]]] | None = None

    def __post_init__(self) -> None:
        self.study, self.folder, self.arms = self.spec.config, self.store.folder, list(self.tasks)
        self.any_code = self.spec.shared.reuse == "any_code"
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
            self.stored_runs(self.any_code)  # which adds the combinations that a stored search reached

    def _design_arm(self, arm: ArmConfig) -> Arm:
        below, gains = self._below(arm), self.gains.get(arm.name, [])
        grids = {other.tuned: other.lrs for other in self.arms if other.name == arm.name}
        return Arm(
            arm.name,
            f"{self.study.baseline} {arm.cell}".strip(),
            Search(grids, self.extend, partial(self._combinations_beyond, arm.name), gains),
            below[-1] if below else None,
            carries_lr=arm.cell_point == HALF_LR or len(below) >= (self.study.tune_rungs or math.inf),
            lr_factor=0.5 if arm.cell_point == HALF_LR else 1.0,
            timing_error=self.timing_errors.get(arm.name, 0.0),
        )

    def _below(self, arm: ArmConfig) -> list[str]:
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

    def _arm(self, name: str, tuned: str) -> ArmConfig:
        return next(arm for arm in self.tasks if (arm.name, arm.tuned) == (name, tuned))

    def task(self, run: PlannedRun) -> Task:
        return self.arm_task(run.arm, run.tuned).for_run(run)

    def arm_task(self, name: str, tuned: str) -> Task:
        return self.tasks[self._arm(name, tuned)]

    def job(self, run: PlannedRun) -> Job:
        task = self.task(run)
        return Job(run, task, self.store.folder_for(task, self.any_code))

    def results(self, run: PlannedRun, folder: RunFolder) -> Results:
        return for_design(run, folder, self.split, self.metric)

    def stored_runs(self, any_code: bool) -> dict[PlannedRun, RunFolder | None]:
        """Follows the design over the stored runs. A run that it asks for in vain has None.

        That run counts as failed here, so that its arm stops and the other arms' later runs are still found.
        """
        found: dict[PlannedRun, RunFolder | None] = {}
        results: dict[PlannedRun, float] = {}
        while runs := self.design.follow(results).next_runs:
            for run in runs:
                folder = found[run] = self.store.find(self.task(run), any_code)
                has_result = folder and (folder.ended or folder.failure)
                results |= self.results(run, folder) if folder and has_result else {run: FAILED}
        return found

    def summary(self) -> str:
        """Says how many runs the study has, and how many of them need training."""
        design = self.design
        where = f"{self.share.workers} at a time" if self.study.launcher == "local" else "through submitit"
        least, most = sum(map(design.least_runs, design.arms)), sum(map(design.most_runs, design.arms))
        further = f" and up to {most - least} more for longer searches and undecided arms," if most > least else ""
        fresh = f" Winners are repeated from seed {design.replicate_from}." if design.replicate_from else ""
        head = (
            f"Plan: {least} runs,{further} {where}. Baseline: {self.study.baseline}. "
            f"Seeds: {', then '.join(map(str, design.looks))}.{fresh}\nFolder: {self.folder}"
        )
        return "\n".join([head, *self._work_left(), *self._other_code()])

    def _work_left(self) -> Iterator[str]:
        stored = self.stored_runs(self.any_code)
        results = {run: self.results(run, folder)[run] for run, folder in stored.items() if folder}
        ended = {run for run, folder in stored.items() if folder and folder.ended} | cliffs(results)
        if len(ended) < len(stored):
            asked, done = Counter(run.arm for run in stored), Counter(run.arm for run in ended)
            left = sum(max(self.design.least_runs(arm), asked[arm.name]) - done[arm.name] for arm in self.design.arms)
            need = "1 run needs" if left == 1 else f"{left} runs need"
            yield f"At least {need} training. Already trained: {len(ended)}."
        elif any(map(math.isnan, results.values())):
            yield f"Already trained: {len(ended)}. What more needs training depends on scores still to be measured."
        else:
            yield "No run needs training."
        if ended and self.must_repeat_a_run:
            yield "One stored run of each arm will be repeated, to check that the trainer still gives its result."

    def _other_code(self) -> Iterator[str]:
        stored = self.stored_runs(any_code=True).items()
        changes = [change for run, folder in stored if folder and (change := self.task(run).code_change(folder))]
        if changes:
            choice = "reuse=any_code accepts them" if self.any_code else "To accept them instead, add reuse=any_code"
            fate = "" if self.any_code else " They will be trained again."
            yield f"Stored runs that other code made: {len(changes)}, since {changes[0]}.{fate} {choice}."

    @property
    def must_repeat_a_run(self) -> bool:
        """No list of files can say what another trainer depends on. Only a repeated run shows that it is unchanged."""
        return self.spec.has_commands and not self.any_code

    def record(self) -> StudyRecord:
        """Returns what study.json holds before any run."""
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
            carried_lr=[arm.name for arm in design.arms if arm.carries_lr and arm.lr_factor == 1],
            half_lr={arm.name: arm.tuned_as for arm in design.arms if arm.lr_factor != 1},
            reuse=self.spec.shared.reuse,
            replicate_from=design.replicate_from,
            notes=list(dict.fromkeys(self.notes)),
            metric=self.metric,
            timing_errors={arm.name: arm.timing_error for arm in design.arms if arm.timing_error},
            further_looks={arm.name: arm.further_looks for arm in design.arms if arm.further_looks},
            **self.facts,
        )
