"""An earlier commit of this repository, to be measured beside today's code."""

import io
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mini_transformer.errors import InputError

ROOT = Path(__file__).resolve().parents[1]


@contextmanager
def checked_out(commit: str) -> Iterator[Path]:
    """A temporary folder with that commit's files."""
    archive = subprocess.run(["git", "archive", "--end-of-options", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise InputError(f"Cannot get {commit} from git: {archive.stderr.decode().strip()}")
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
        yield Path(folder)


@contextmanager
def imported_from(folder: Path) -> Iterator[None]:
    """Within it, `import mini_transformer` gives the package in `folder`. What is built there lives on after it."""

    def unload() -> dict:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith("mini_transformer")}

    todays = unload()
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        unload()
        sys.modules.update(todays)
