"""What a study's study.yaml holds beyond a study that one would write, and whether its code may run."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path

from mini_transformer.config.schema import Settings
from mini_transformer.errors import InputError
from mini_transformer.formats import FORMAT, read_json, require_known_format
from mini_transformer.storage.code import Code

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
        require_known_format(tree["stored"]["format"], path)
        stored = Stored(**tree["stored"])
        if not all(re.fullmatch(r"[\w-]+", name) for name in stored.folders):
            raise TypeError
    except (TypeError, KeyError, AttributeError):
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
