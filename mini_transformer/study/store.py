"""A study's folder: which one it gets, the runs that it takes from its siblings, and its study.yaml."""

import json
import re
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

import yaml

from mini_transformer.config.schema import Settings
from mini_transformer.console import say
from mini_transformer.errors import InputError
from mini_transformer.formats import FORMAT, read_json, require_known_format
from mini_transformer.storage.code import Code
from mini_transformer.storage.files import writing
from mini_transformer.storage.folder import RunFolder
from mini_transformer.storage.reuse import find_run, new_folder
from mini_transformer.study.records import StudyRecord, move_report_aside
from mini_transformer.study.workers import Task

STUDIES = Path("studies")  # where a study's folder is, without study.dir
STUDY_FILE, COPIES = "study.yaml", "study_code"
HEADER = "# Written by mini-transformer. To repeat the study: mini-transformer study study=THIS_FILE\n"
RUNS_CODE = re.compile(r"command|module|slurm|trust_code|experiment|\$\{")  # settings through which it could


@dataclass
class Stored:
    format: int = FORMAT
    modules: dict[str, str] = field(default_factory=dict)  # by ffn.module, the folder in COPIES that has its code
    pickles: list[str] = field(default_factory=list)  # the folders of what a running program had registered
    presets: str | None = None  # the folder with a copy of --config-dir
    text: list[str] = field(default_factory=list)  # the fingerprints of the tokens
    timed_steps: dict[str, int] = field(default_factory=dict)
    timing_errors: dict[str, float] = field(default_factory=dict)
    arms: list[str] = field(default_factory=list)
    replicate_from: int = 0

    @property
    def folders(self) -> list[str]:
        return [*self.modules.values(), *self.pickles, *filter(None, [self.presets])]


def has_study_file(folder: Path) -> bool:
    """One that a study wrote, and not the user."""
    path = folder / STUDY_FILE
    return path.is_file() and path.read_bytes().startswith(HEADER.encode())


def read_stored(path: Path, tree: Settings, trust_code: bool) -> Stored:
    """`tree` is all that the file says."""
    try:
        section = yaml.safe_load(path.read_bytes())["stored"]  # to OmegaConf, a hash such as 5e67 is a number
        require_known_format(section["format"], path)
        stored = Stored(**section)
        if not all(re.fullmatch(r"[\w-]+", name) for name in stored.folders):
            raise TypeError
    except (TypeError, KeyError, AttributeError, yaml.YAMLError):
        raise InputError(f"The section `stored` of {path} is damaged. Restore the file.") from None
    settings = {key: value for key, value in tree.items() if key != "stored"}
    if not trust_code and (stored.folders or RUNS_CODE.search(json.dumps(settings, default=str))):
        sealed(path, stored).require_own(path, f"it and any {path.with_name(COPIES)}")
    return stored


def sealed(path: Path, stored: Stored) -> Code:
    """The file with its copies of code, as something that can be marked as the user's own."""
    inside = [file for name in stored.folders for file in sorted((path.parent / COPIES / name).rglob("*"))]
    files = {file.relative_to(path.parent).as_posix(): file.read_bytes() for file in (path, *inside) if file.is_file()}
    return Code("", {STUDY_FILE: None}, {}, files)


def read_copy(study_folder: Path, name: str) -> Code:
    folder = study_folder / COPIES / name
    if not (folder / "code.json").is_file():
        raise InputError(f"{folder} is missing, and holds code that this study needs. Restore it.")
    return Code.read(folder, read_json(folder / "code.json").get("code", {}))


class Store:
    def __init__(self, given: str | None, default_name: str, arms: list[str]) -> None:
        """`given` is study.dir. Without it, a study goes into the folder of the one that it repeats or extends."""
        self.siblings: dict[Path, StudyRecord] = {}  # with the same name and shared settings: NAME, NAME-2 and so on
        self.folder = Path(given).expanduser() if given else STUDIES / default_name
        while not given and (record := StudyRecord.read(self.folder)):
            self.siblings[self.folder] = record
            self.folder = STUDIES / f"{default_name}-{len(self.siblings) + 1}"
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
