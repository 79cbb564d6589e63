"""A study's folder, and the runs that it can take from the studies beside it."""

import shutil
from dataclasses import replace
from pathlib import Path

from mini_transformer.console import say
from mini_transformer.storage.files import writing
from mini_transformer.storage.folder import RunFolder
from mini_transformer.storage.records import StudyRecord
from mini_transformer.storage.reports import move_report_aside
from mini_transformer.storage.reuse import find_run, new_folder
from mini_transformer.study.job import Task
from mini_transformer.study.stored import COPIES, STUDY_FILE, has_study_file


class Store:
    def __init__(self, given: str | None, default_name: str, arms: list[str]) -> None:
        """`given` is study.dir. Without it, a study goes into the folder of the one that it repeats or extends."""
        self.siblings: dict[Path, StudyRecord] = {}  # with the same name and shared settings: NAME, NAME-2 and so on
        self.folder = Path(given).expanduser() if given else Path("studies", default_name)
        while not given and (record := StudyRecord.read(self.folder)):
            self.siblings[self.folder] = record
            self.folder = Path("studies", f"{default_name}-{len(self.siblings) + 1}")
        if extended := [folder for folder, record in self.siblings.items() if set(record.arms) <= set(arms)]:
            self.folder = max(extended, key=lambda folder: len(self.siblings[folder].arms))
        self.earlier = StudyRecord.read(self.folder)  # what the folder held before this study
        self.runs = self.folder.absolute() / "runs"

    def find(self, task: Task, any_code: bool) -> RunFolder | None:
        """Looks in this study's folder, and then for a run that has ended in a sibling's."""
        in_siblings = (find_run(task, folder / "runs", any_code) for folder in self.siblings if folder != self.folder)
        return find_run(task, self.runs, any_code) or next((run for run in in_siblings if run and run.ended), None)

    def folder_for(self, task: Task, any_code: bool) -> RunFolder:
        """A sibling's run is copied, so that each study's folder is whole by itself."""
        found = self.find(task, any_code)
        if found and found.path.parent == self.runs:
            return found
        own = new_folder(task, self.runs)
        if found and not own.path.exists():
            partial, ignore = self.runs / f".{own.path.name}.partial", shutil.ignore_patterns("wandb", ".lock")
            with writing(self.runs):
                shutil.copytree(found.path, partial, ignore=ignore, dirs_exist_ok=True)
                partial.rename(own.path)
        return own

    def move_earlier_aside(self) -> None:
        """Moves the earlier study's record and report. Its runs stay where they are, and it still finds them."""
        assert self.earlier
        folder, aside = self.folder, move_report_aside(self.folder)
        runs = [replace(run, run_dir=f"../../{run.run_dir}") for run in self.earlier.runs]
        replace(self.earlier, runs=runs).write(aside)
        if has_study_file(folder):
            (folder / STUDY_FILE).rename(aside / STUDY_FILE)
            if (folder / COPIES).is_dir():
                shutil.copytree(folder / COPIES, aside / COPIES)
        say(f"{folder} held a different study. That one, with its report, is now in {aside}.")
