"""A study's study.json, and what it takes over from the study that its folder held."""

import shutil
from dataclasses import replace
from pathlib import Path

from mini_transformer.analysis.search import PlannedRun
from mini_transformer.console import say
from mini_transformer.storage.records import StudyRecord, StudyRun
from mini_transformer.storage.reports import new_earlier_folder, written
from mini_transformer.study.ledger import has_ended
from mini_transformer.study.plan import Plan
from mini_transformer.study.seen import changed_late
from mini_transformer.study.stored import COPIES, STUDY_FILE, has_study_file


class Index:
    """It lists every run that has been asked for, and the finished ones of the study before."""

    def __init__(self, plan: Plan) -> None:
        self.folder, self.record = plan.folder, plan.record()
        self.inherited: list[StudyRun] = []
        self.is_finished = is_finished(plan)
        earlier = plan.ledger.earlier
        if earlier:
            ended = [run for run in earlier.runs if has_ended(run, plan.folder)]
            self.inherited = [run for run in ended if _still_belongs(run, earlier, self.record, plan)]
            if _same_design(earlier, self.record) and self.inherited == ended:
                self.record.changed_late = earlier.changed_late
                if self.is_finished and earlier.scores != self.record.scores:
                    replace(earlier, scores=self.record.scores).write(plan.folder)
                return
        self.record.changed_late = changed_late(plan)
        if earlier:
            _move_aside(plan.folder, earlier)

    def write(self, folders: dict[PlannedRun, Path]) -> None:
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


def is_finished(plan: Plan) -> bool:
    """Whether its folder holds this very study with its report. Not even a newer method takes it further."""
    earlier, new = plan.ledger.earlier, plan.record()
    if not earlier or not _same_design(earlier, new) or not written(plan.folder):
        return False
    return all(has_ended(run, plan.folder) and _still_belongs(run, earlier, new, plan) for run in earlier.runs)


def _still_belongs(run: StudyRun, earlier: StudyRecord, new: StudyRecord, plan: Plan) -> bool:
    search = new.lr_search.get(run.variant)
    same_search = earlier.lr_search.get(run.variant, search) == search
    if run.stage != "tune" and (earlier.tuning, earlier.metric) != (new.tuning, new.metric):
        return False
    if run.stage == "replicate" and earlier.replicate_from != new.replicate_from:
        return False
    in_seeds = run.stage != "confirm" or run.seed in plan.design.confirming_seeds
    return same_search and in_seeds and bool(plan.find_arm(run, plan.folder))


def _same_design(earlier: StudyRecord, new: StudyRecord) -> bool:
    def design(record: StudyRecord) -> object:
        places = {arm: record.place(arm) for arm in record.arms}
        method = record.schedule, record.margin, record.tuning, record.replicate_from, record.metric, record.all_pairs
        return places, record.baseline, method

    return design(earlier) == design(new) and earlier.lr_search in ({}, new.lr_search)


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
