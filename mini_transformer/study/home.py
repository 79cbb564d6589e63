"""A study's folder: which one it is, and copying into it the runs that a related study has made."""

import itertools
import shutil
from contextlib import suppress
from pathlib import Path

from mini_transformer.config.schema import Config
from mini_transformer.errors import InputError
from mini_transformer.storage.files import slug, writing
from mini_transformer.storage.folder import RunFolder
from mini_transformer.storage.identity import study_name
from mini_transformer.storage.records import StudyRecord


def relatives(default: Path) -> list[Path]:
    """The folders of studies with the same name and shared settings: NAME, NAME-2, NAME-3 and so on."""
    folders: list[Path] = []
    while ((folder := _numbered(default, len(folders) + 1)) / "study.json").exists():
        folders.append(folder)
    return folders


def _numbered(default: Path, number: int) -> Path:
    return default if number == 1 else default.with_name(f"{default.name}-{number}")


def sample_runs(given: str | None, name: str, shared: Config) -> list[RunFolder]:
    """A run of each stored study that this one may be, before its text has been read."""
    folders = [Path(given).expanduser()] if given else Path("studies").glob(f"{slug(name)}-*")
    runs = []
    for folder in folders:
        for path in itertools.islice(folder.glob("runs/*/config.yaml"), 1):
            run = RunFolder(path.parent)
            with suppress(InputError):
                if given or folder.name == study_name(name, shared, run.identity.data):
                    runs.append(run)
    return runs


def choose_folder(default: Path, arms: list[str]) -> Path:
    """That of the study which this one repeats or extends. A study that lacks one of its arms gets a new folder."""
    stored = {folder: set(record.arms) for folder in relatives(default) if (record := StudyRecord.read(folder))}
    if within := [folder for folder, names in stored.items() if names <= set(arms)]:
        return max(within, key=lambda folder: len(stored[folder]))
    return _numbered(default, len(stored) + 1)


def borrow_run(found: RunFolder, runs: Path) -> None:
    """Copies a related study's run into `runs`, so that each study's folder is whole by itself."""
    if not (runs / found.path.name).exists():
        partial = runs / f".{found.path.name}.partial"
        with writing(runs):
            shutil.copytree(found.path, partial, ignore=shutil.ignore_patterns("wandb", ".lock"), dirs_exist_ok=True)
            partial.rename(runs / found.path.name)
