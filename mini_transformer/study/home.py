"""A study's folder: which one it is, and what becomes of an earlier study there."""

import itertools
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mini_transformer.config.schema import Config
from mini_transformer.console import say
from mini_transformer.errors import InputError
from mini_transformer.storage.files import slug, writing
from mini_transformer.storage.folder import RunFolder
from mini_transformer.storage.identity import study_name
from mini_transformer.storage.records import StudyRecord
from mini_transformer.storage.reports import new_earlier_folder, written


def relatives(default: Path) -> list[Path]:
    """The folders of studies with the same name and shared settings."""
    numbered = (default.with_name(f"{default.name}-{number}") for number in itertools.count(2))
    return list(
        itertools.takewhile(lambda folder: (folder / "study.json").exists(), itertools.chain([default], numbered))
    )


def sample_runs(given: str | None, name: str, shared: Config) -> list[RunFolder]:
    """A run of each stored study that this one may be, before its text has been read."""
    runs = []
    for folder in [Path(given).expanduser()] if given else Path("studies").glob(f"{slug(name)}-*"):
        with suppress(InputError):
            for run in [RunFolder(path.parent) for path in itertools.islice(folder.glob("runs/*/config.yaml"), 1)]:
                runs += [run] if given or folder.name == study_name(name, shared, run.identity.data) else []
    return runs


def choose_folder(default: Path, arms: list[str]) -> Path:
    """That of the study which this one repeats or extends. A study with other arms gets its own."""
    stored = {folder: set(record.arms) for folder in relatives(default) if (record := StudyRecord.read(folder))}
    if within := [folder for folder, names in stored.items() if names <= set(arms)]:
        return max(within, key=lambda folder: len(stored[folder]))
    return default.with_name(f"{default.name}-{len(stored) + 1}") if stored else default


def borrow(run: Path, home: Path) -> None:
    """Copies a relative's run, so that each study's folder is whole by itself."""
    partial = home / f".{run.name}.partial"
    with writing(home):
        shutil.copytree(run, partial, ignore=shutil.ignore_patterns("wandb", ".lock"), dirs_exist_ok=True)
        partial.rename(home / run.name)


def changed_late(folder: Path, earlier: StudyRecord, new: StudyRecord) -> list[str]:
    """The error rate holds for a design that was fixed before its results were seen."""
    changes = list(earlier.changed_late)
    if any(run.stage == "confirm" and RunFolder(folder / run.run_dir).ended for run in earlier.runs) or written(folder):
        if new.schedule[-1] > earlier.schedule[-1]:
            changes.append(f"the number of seeds was raised from {earlier.schedule[-1]} to {new.schedule[-1]}")
        if (new.margin or 0) > (earlier.margin or 0):
            changes.append(f"the margin was set to {new.margin:g}")
    return changes


def extends(earlier: StudyRecord, new: StudyRecord) -> bool:
    """Given that its runs are the same, whether the new report will say all that the earlier one did."""
    same_search = all(new.lr_search.get(arm) == search for arm, search in earlier.lr_search.items())
    same_places = all(arm in new.arms and new.place(arm) == earlier.place(arm) for arm in earlier.arms)
    more_seeds = new.schedule[0] >= earlier.schedule[0] and new.schedule[-1] >= earlier.schedule[-1]
    return (
        same_search and same_places and more_seeds and (new.baseline, new.margin) == (earlier.baseline, earlier.margin)
    )


def keep_earlier(folder: Path, earlier: StudyRecord) -> None:
    """Moves a study's record and report aside. Its runs stay where they are, and it still finds them."""
    aside = new_earlier_folder(folder)
    replace(earlier, runs=[replace(run, run_dir=f"../../{run.run_dir}") for run in earlier.runs]).write(aside)
    for name in written(folder):
        (aside / name).parent.mkdir(exist_ok=True)
        (folder / name).rename(aside / name)
    say(f"{folder} held a different study. That one, with its report, is now in {aside}.")
