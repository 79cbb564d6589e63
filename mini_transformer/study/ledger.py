"""The ledger: one file beside the studies, with a line for each arm whose results on its seeds have been seen.

A gap that is looked at again gets less of the error rate, and a baseline that has met other challengers makes a win
repeat on fresh seeds. Both are decided from the ledger alone.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from filelock import FileLock

from mini_transformer.config.schema import digest
from mini_transformer.errors import InputError
from mini_transformer.formats import damaged
from mini_transformer.stats.arm import Arm
from mini_transformer.stats.design import Design
from mini_transformer.stats.search import PlannedRun
from mini_transformer.storage.files import read_rows, to_json, write_atomic, writing
from mini_transformer.storage.folder import RunFolder
from mini_transformer.study.plan import Plan
from mini_transformer.study.records import StudyRecord
from mini_transformer.study.workers import Task

LEDGER = ".ledger.jsonl"


@dataclass(frozen=True)
class Look:
    """A line of the ledger."""

    folder: str  # the name of the study's folder
    arms: str  # a digest of the names of the study's arms
    table: str  # the same for the arms that were compared with one another
    name: str
    key: str  # of the arm's runs, without their LR and seed
    code_hash: str
    first_seed: int
    looks: list[int]
    further_looks: int
    metric: str
    higher_is_better: bool
    margin: float | None
    replicate_from: int | None
    replicated_on: list[int]
    pattern: str | None = None  # which says what is measured, if another trainer makes the runs


class Ledger:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.name = plan, plan.folder.resolve().name
        self.path = plan.folder.resolve().parent / LEDGER
        self.lines = self._read()
        self.unsaved: list[Look] = []
        self.ours: dict[str, set[tuple[str, str]]] = defaultdict(set)  # each arm's keys and code hashes
        for arm, task in plan.tasks.items():
            self.ours[arm.name].add(_arm_id(task))
        if plan.store.earlier and all(line.folder != self.name for line in self.lines):
            self._add_study_from_elsewhere(plan.store.earlier)

        seeds = plan.design.confirming_seeds
        self.tables: dict[str, list[Look]] = defaultdict(list)  # those that have seeds of this study's
        for line in self.lines:
            if line.first_seed < seeds.stop and seeds.start < line.first_seed + line.looks[-1]:
                self.tables[line.table].append(line)

    def _read(self) -> list[Look]:
        try:
            return [Look(**row) for row in read_rows(self.path)]
        except (InputError, TypeError):
            raise damaged(self.path) from None

    def _add_study_from_elsewhere(self, record: StudyRecord) -> None:
        """The folder holds a study that this ledger does not know, as after a move."""
        confirming = [run for run in record.runs if run.stage == "confirm"]
        first_runs = {
            run.variant: run for run in reversed(confirming) if RunFolder(self.plan.folder / run.run_dir).ended
        }
        for name, run in first_runs.items():
            folder, arm_id = RunFolder(self.plan.folder / run.run_dir), (run.run_dir, "unknown")
            for task in (task for arm, task in self.plan.tasks.items() if (arm.name, arm.tuned) == (name, run.tuned)):
                wanted = task.for_run(run.run)
                if not wanted.differences(folder):
                    key, code_hash = _arm_id(task)
                    arm_id = key, "unknown" if wanted.code_change(folder) else code_hash
            replicated_on = [run.seed for run in record.runs if (run.variant, run.stage) == (name, "replicate")]
            self._add(record, "from elsewhere", name, arm_id, min(run.seed for run in confirming), replicated_on)

    def _add(
        self,
        record: StudyRecord,
        design: str,
        name: str,
        arm_id: tuple[str, str],
        first_seed: int,
        replicated_on: list[int],
    ) -> None:
        metric, pattern = record.metric, self.plan.study.pattern
        method = first_seed, record.schedule, metric.name, metric.higher_is_better, record.margin, record.replicate_from
        line = Look(
            folder=self.name,
            arms=digest(sorted(record.arms)),
            table=digest(self.name, design, method, record.place(name).cell, *filter(None, [pattern])),
            name=name,
            key=arm_id[0],
            code_hash=arm_id[1],
            first_seed=first_seed,
            looks=record.schedule,
            further_looks=record.further_looks.get(name, 0),
            metric=metric.name,
            higher_is_better=metric.higher_is_better,
            margin=record.margin,
            replicate_from=record.replicate_from,
            replicated_on=replicated_on,
            pattern=pattern,
        )
        if line not in self.lines:
            self.lines.append(line)
            self.unsaved.append(line)

    def enter(self, record: StudyRecord, run: PlannedRun, replicated_on: list[int]) -> None:
        """Appends the line of that run's arm, unless it is there already."""
        design = digest({name: sorted(arm_ids) for name, arm_ids in self.ours.items()})
        first_seed = self.plan.design.confirming_seeds.start
        self._add(record, design, run.arm, _arm_id(self.plan.arm_task(run.arm, run.tuned)), first_seed, replicated_on)
        if self.unsaved:
            with writing(self.path), FileLock(f"{self.path}.lock"):
                rows = [*read_rows(self.path), *map(asdict, self.unsaved)]
                write_atomic(self.path, "".join(to_json(row) + "\n" for row in rows))
            self.unsaved.clear()

    def correct(self, design: Design) -> Design:
        """Corrects a design for earlier comparisons on the same seeds."""
        arms = []
        for arm in design.arms:
            seen = self._looks_at(arm)
            # A schedule that was used before keeps its place, so going back to it changes nothing.
            places = {tuple(line.looks): line.further_looks for line in reversed(seen) if line.looks[-1] > 1}
            further_looks = places.get(tuple(design.looks), max(places.values(), default=-1) + 1)
            replicated_on = next((line.replicated_on for line in seen if line.replicated_on), [])
            arms.append(replace(arm, further_looks=further_looks, replicated_on=replicated_on))
        is_required = self.plan.study.replicate or any(arm.replicated_on for arm in arms)
        return replace(design, arms=arms, replicate_from=self._replicate_from(design, is_required))

    def _has_our_metric(self, line: Look) -> bool:
        """On another metric an arm is another challenger, since the metric may have been chosen to suit it."""
        metric = self.plan.metric
        has_our_pattern = line.pattern in (None, self.plan.study.pattern)
        return has_our_pattern and (line.metric, line.higher_is_better) == (metric.name, metric.higher_is_better)

    def _is_arm(self, line: Look, name: str, any_code: bool = False) -> bool:
        any_code = any_code or self.plan.any_code
        return any(line.key == key and (any_code or line.code_hash == code_hash) for key, code_hash in self.ours[name])

    def _is_ours(self, line: Look) -> bool:
        return self._has_our_metric(line) and any(self._is_arm(line, name) for name in self.ours)

    def _challengers(self, baseline: str) -> Iterator[Look]:
        """The arms that have met this baseline. An edit need not change its luck, so its code does not matter."""
        for table in self.tables.values():
            names = {line.name for line in table if self._is_arm(line, baseline, any_code=True)}
            yield from (line for line in table if names - {line.name})

    def _looks_at(self, arm: Arm) -> list[Look]:
        """The earlier looks at this arm's gap, oldest first."""
        if arm.name == arm.baseline:
            return []
        lines = filter(self._has_our_metric, self._challengers(arm.baseline))
        return [line for line in lines if self._is_arm(line, arm.name)]

    def _replicate_from(self, design: Design, is_required: bool) -> int | None:
        """The first seed on which wins are repeated, or None if they need not be."""
        after_own, names, stored = design.confirming_seeds.stop, list(self.ours), self.plan.spec.stored
        for first, *others in reversed(self.tables.values()):
            is_this_study = (first.folder, first.arms) == (self.name, digest(sorted(names)))
            if is_this_study and all(map(self._is_ours, [first, *others])):  # later challengers do not count against it
                if (first.replicate_from or 0) >= after_own or not (is_required or first.replicate_from):
                    return first.replicate_from
                break
        challengers = [
            line for baseline in {arm.baseline for arm in design.arms} for line in self._challengers(baseline)
        ]
        if stored.replicate_from >= after_own and stored.arms == names and all(map(self._has_our_metric, challengers)):
            return stored.replicate_from
        if not is_required and all(map(self._is_ours, challengers)):
            return None
        return max([after_own, *((line.replicate_from or line.first_seed) + line.looks[-1] for line in self.lines)])


def _arm_id(task: Task) -> tuple[str, str]:
    return task.arm_key, task.code_hash
