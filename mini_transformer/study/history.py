"""What a study takes over from earlier ones: their runs, and what had been seen of them."""

import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from mini_transformer.analysis.search import Run
from mini_transformer.console import say
from mini_transformer.storage.folder import RunFolder
from mini_transformer.storage.records import StudyRecord, StudyRun
from mini_transformer.storage.reports import new_earlier_folder, written
from mini_transformer.study.base import BasePlan
from mini_transformer.study.stored import COPIES, STUDY_FILE, has_study_file


class Index:
    """A study's study.json. It lists every run that has been asked for, and the finished ones of the study before."""

    def __init__(self, plan: BasePlan) -> None:
        self.folder, self.record = plan.folder, plan.record()
        self.inherited: list[StudyRun] = []
        self.is_finished = is_finished(plan)
        earlier = StudyRecord.read(plan.folder)
        if earlier:
            ended = [run for run in earlier.runs if has_ended(run, plan.folder)]
            self.inherited = [run for run in ended if _still_belongs(run, earlier, self.record, plan)]
            if _same_design(earlier, self.record) and self.inherited == ended:
                self.record.changed_late = earlier.changed_late
                if self.is_finished and earlier.scores != self.record.scores:
                    replace(earlier, scores=self.record.scores).write(plan.folder)
                return
        self.record.changed_late = _changed_late(plan, self.record)
        if earlier:
            _move_aside(plan.folder, earlier)

    def write(self, folders: dict[Run, Path]) -> None:
        """`folders` has the runs that the design has asked for."""
        root = self.folder.absolute()
        asked = [
            StudyRun(run.arm, run.stage, run.seed, run.lr, path.relative_to(root).as_posix(), run.tuned)
            for run, path in folders.items()
        ]
        chosen = {run.variant: (run.lr, run.tuned) for run in asked if run.stage == "confirm"}

        def is_still_of_use(run: StudyRun) -> bool:
            if run.variant not in chosen:
                return True
            return run.stage == "confirm" and (run.lr, run.tuned) == chosen[run.variant]

        self.record.runs = asked + [run for run in self.inherited if run not in asked and is_still_of_use(run)]
        self.record.write(self.folder)


def is_finished(plan: BasePlan) -> bool:
    """Whether its folder holds this very study with its report. Not even a newer method takes it further."""
    earlier, new = StudyRecord.read(plan.folder), plan.record()
    if not earlier or not _same_design(earlier, new) or not written(plan.folder):
        return False
    return all(has_ended(run, plan.folder) and _still_belongs(run, earlier, new, plan) for run in earlier.runs)


def _still_belongs(run: StudyRun, earlier: StudyRecord, new: StudyRecord, plan: BasePlan) -> bool:
    search = new.lr_search.get(run.variant)
    same_search = earlier.lr_search.get(run.variant, search) == search  # format 1 kept no digest
    if run.stage != "tune" and (earlier.tuning, earlier.metric) != (new.tuning, new.metric):
        return False
    if run.stage == "replicate" and earlier.replicate_from != new.replicate_from:
        return False
    in_seeds = run.stage != "confirm" or run.seed in plan.design.confirming_seeds
    return same_search and in_seeds and bool(plan.arm_that_makes(run, plan.folder))


def has_ended(run: StudyRun, study_folder: Path) -> bool:
    return RunFolder(study_folder / run.run_dir).status in ("finished", "diverged")


def records_in(home: Path) -> Iterator[tuple[Path, StudyRecord]]:
    """The studies that a folder has held, each with where its record is now."""
    for folder in [*sorted(home.glob("earlier/*")), home]:
        if record := StudyRecord.read(folder):
            yield folder, record


def _same_design(earlier: StudyRecord, new: StudyRecord) -> bool:
    def design(record: StudyRecord) -> object:
        places = {arm: record.place(arm) for arm in record.arms}
        method = record.schedule, record.margin, record.tuning, record.replicate_from, record.metric
        return places, record.baseline, method

    return design(earlier) == design(new) and earlier.lr_search in ({}, new.lr_search)


def _changed_late(plan: BasePlan, new: StudyRecord) -> list[str]:
    """The error rate holds for a design that was fixed before any of its runs had been seen, in whichever study."""
    changes = []
    for home in dict.fromkeys([plan.folder, *plan.relatives]):
        for folder, seen in records_in(home):
            if not _shares_results(seen, folder, plan):
                continue
            changes += seen.changed_late
            if (new.metric.name, new.metric.higher_is_better) != (seen.metric.name, seen.metric.higher_is_better):
                changes.append(f"the metric was changed from {seen.metric.name} to {new.metric.name}")
            elif (new.margin or 0) > (seen.margin or 0):
                changes.append(f"the margin was set to {new.margin:g}")
    return list(dict.fromkeys(changes))


def _shares_results(seen: StudyRecord, folder: Path, plan: BasePlan) -> bool:
    """It takes two arms to have seen a gap, so a baseline that meets a new challenger does not count."""
    confirming = [run for run in seen.runs if run.stage == "confirm" and run.seed in plan.design.confirming_seeds]
    one_of_each_arm = {run.variant: run for run in confirming if has_ended(run, folder)}
    shared = [run for run in one_of_each_arm.values() if plan.arm_that_makes(run, folder, under_any_name=True)]
    return len(shared) > 1


def _move_aside(folder: Path, earlier: StudyRecord) -> None:
    """Moves a study's record and report. Its runs stay where they are, and it still finds them."""
    aside = new_earlier_folder(folder)
    replace(earlier, runs=[replace(run, run_dir=f"../../{run.run_dir}") for run in earlier.runs]).write(aside)
    if has_study_file(folder):
        (folder / STUDY_FILE).rename(aside / STUDY_FILE)
        if (folder / COPIES).is_dir():
            shutil.copytree(folder / COPIES, aside / COPIES)
    for name in written(folder):
        (aside / name).parent.mkdir(exist_ok=True)
        (folder / name).rename(aside / name)
    say(f"{folder} held a different study. That one, with its report, is now in {aside}.")
