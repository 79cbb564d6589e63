"""A snapshot of a user's code, and whether this user has agreed to run it."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from mini_transformer.config.schema import Settings, digest
from mini_transformer.errors import InputError, first_line
from mini_transformer.source import hash_sources
from mini_transformer.storage.files import write_files

CODE_FOLDER = "ffn_code"


@dataclass
class Code:
    digest: str  # of the classes as they are in memory, if they were taken from a running program
    entries: dict[str, str | None]  # the files to run, each with its ffn.module; None for a pickle of classes
    places: dict[str, str]  # where each source file was
    files: dict[str, bytes]  # by the path that imports find them at
    names: list[str] = field(default_factory=list)  # what it registers
    packages: list[str] = field(default_factory=list)  # the user's own that it imports, and may not hold whole

    @property
    def modules(self) -> list[str]:
        """Lists the modules to import. There are none for classes that were taken from a running program."""
        return [module for module in self.entries.values() if module]

    @property
    def code_hash(self) -> str:
        """The name of a file that ffn.module gives does not count."""
        if not self.modules:
            return self.digest
        imported = {name: content for name, content in self.files.items() if name not in self.entries}
        return digest(hash_sources(imported), sorted(hash_sources({"": self.files[name]}) for name in self.entries))

    @property
    def manifest(self) -> Settings:
        return vars(self) | {"files": list(self.files)}

    def write(self, run: Path) -> None:
        write_files(run / CODE_FOLDER, self.files)

    @classmethod
    def read(cls, run: Path, manifest: Settings) -> "Code":
        try:
            if any(Path(name).is_absolute() or ".." in Path(name).parts for name in manifest["files"]):
                raise OSError("it names a file outside the folder")
            files = {name: (run / CODE_FOLDER / name).read_bytes() for name in manifest["files"]}
            return replace(cls(**manifest), files=files)
        except (OSError, KeyError, TypeError) as error:
            raise InputError(f"The copy of the variant's code in {run} is damaged: {first_line(error)}.") from None

    @property
    def trust_hash(self) -> str:
        """Hashes the exact bytes, what would be imported, and the places that it would be imported from."""
        contents = {name: hashlib.sha256(content).hexdigest() for name, content in self.files.items()}
        parts = [*self.entries.values(), *self.entries, self.places, contents]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    @property
    def _mark(self) -> Path:
        state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser()
        return state / "mini-transformer" / "own-code" / self.trust_hash

    def mark_as_own(self) -> None:
        """The user has trained with this code. The mark is kept in their home, where no run folder can bring one."""
        with suppress(OSError):  # without it, the run opens with --trust-code
            self._mark.parent.mkdir(parents=True, exist_ok=True)
            self._mark.touch()

    def require_own(self, run: Path, where: Path | str) -> None:
        if not self._mark.exists():
            raise InputError(
                f"Opening {run} would run code that you have not trained with on this machine. "
                f"Read {where}, and if you trust it add --trust-code (in Python, trust_code=True)."
            )


def is_untrusted_path(run: Path, file: Path) -> bool:
    """Whether a file that a run only names, and has no copy of, may be the sender's and not the user's."""
    home = run.resolve()
    if (home.parent.parent / "study.json").exists():
        home = home.parent.parent
    if not file.is_absolute() or file.is_relative_to("/proc") or file.resolve().is_relative_to(home):
        return True
    return hasattr(os, "getuid") and file.stat().st_uid not in (0, os.getuid())
