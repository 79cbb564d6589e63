"""What is on disk: a study's folder, the studies beside it, and the runs that it can take from them."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from mini_transformer.errors import InputError
from mini_transformer.storage.files import writing
from mini_transformer.storage.folder import RunFolder
from mini_transformer.storage.records import StudyRecord, StudyRun
from mini_transformer.study.job import Task


class Entry(NamedTuple):
    """A stored study."""

    home: Path  # where it ran
    folder: Path  # where its record is now: there, or under earlier/ if another study has replaced it
    record: StudyRecord


class Ledger:
    def __init__(self, given: str | None, default_name: str, arms: list[str]) -> None:
        """`given` is study.dir. Without it a study goes into the folder of the one that it repeats or extends."""
        self.relatives: dict[Path, StudyRecord] = {}  # with the same name and shared settings: NAME, NAME-2 and so on
        self.folder = Path(given).expanduser() if given else Path("studies", default_name)
        while not given and (record := StudyRecord.read(self.folder)):
            self.relatives[self.folder] = record
            self.folder = Path("studies", f"{default_name}-{len(self.relatives) + 1}")
        if within := [folder for folder, record in self.relatives.items() if set(record.arms) <= set(arms)]:
            self.folder = max(within, key=lambda folder: len(self.relatives[folder].arms))

    @property
    def earlier(self) -> StudyRecord | None:
        """What the folder holds now."""
        return StudyRecord.read(self.folder)

    @property
    def family(self) -> list[Path]:
        """The folders whose runs this study may use, beginning with its own."""
        return [folder.absolute() for folder in dict.fromkeys([self.folder, *self.relatives])]

    @cached_property
    def entries(self) -> list[Entry]:
        """This study as it was, those in the folders beside it, and all that they have replaced."""
        beside = {path.parent for path in self.folder.absolute().parent.glob("*/study.json")}
        return [entry for home in sorted({*beside, *self.family}) for entry in entries_in(home)]

    def find(self, task: Task) -> RunFolder | None:
        """In this study's folder, or else, if it has ended, in a relative's."""
        for home in self.family:
            if (found := task.find(home / "runs")) and (found.ended or home == self.family[0]):
                return found
        return None

    def folder_for(self, task: Task) -> RunFolder:
        """A relative's run is copied, so that each study's folder is whole by itself."""
        runs = self.family[0] / "runs"
        if not (found := self.find(task)):
            return task.new_folder(runs)
        if found.path.parent == runs:
            return found
        own = task.new_folder(runs) if (runs / found.path.name).exists() else RunFolder(runs / found.path.name)
        if not own.path.exists():
            partial = runs / f".{own.path.name}.partial"
            with writing(runs):
                shutil.copytree(
                    found.path, partial, ignore=shutil.ignore_patterns("wandb", ".lock"), dirs_exist_ok=True
                )
                partial.rename(own.path)
        return own


def entries_in(home: Path) -> Iterator[Entry]:
    for folder in [*sorted(home.glob("earlier/*")), home]:
        with suppress(InputError, OSError):  # a neighbour that is damaged, or of a later format
            if record := StudyRecord.read(folder):
                yield Entry(home, folder, record)


def has_ended(run: StudyRun, study_folder: Path) -> bool:
    return RunFolder(study_folder / run.run_dir).status in ("finished", "diverged")
