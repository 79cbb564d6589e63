"""Atomic writes, locks and strict JSON."""

import hashlib
import json
import math
import os
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mini_transformer.errors import InputError
from mini_transformer.formats import FORMAT


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: a number that is not finite becomes null."""

    def strict(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: strict(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [strict(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(strict(value), indent=indent, allow_nan=False)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a full disk or a read-only folder into a message."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror or error}. What was saved before is intact. "
            "Free some space or choose another folder, then repeat the command."
        ) from None


def write_atomic(path: Path, content: str | bytes) -> None:
    """After a crash at any moment, `path` holds either what it held or all of `content`."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")  # several processes may write at once
    with writing(path):
        try:
            with partial.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_files(folder: Path, files: dict[str, bytes]) -> None:
    """Makes the folders that they need."""
    for name, content in files.items():
        with writing(folder / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomic(folder / name, content)


def write_record(path: Path, record: Mapping[str, Any]) -> None:
    write_atomic(path, to_json({"format": FORMAT, **record}, 1))


def read_rows(path: Path) -> list[Any]:
    """The complete rows of a log. A last line without its newline was cut short by a crash."""
    rows = []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else [], 1):
        try:
            rows.append(json.loads(line))
        except ValueError:
            raise InputError(f"{path} is damaged at line {number}. Restore it, or redo the run.") from None
    return rows


@contextmanager
def locked(folder: Path, wait: bool = False) -> Iterator[None]:
    lock = FileLock(folder / ".lock", timeout=-1 if wait else 0)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"{folder} is in use by another process. Wait for it, or choose another folder.") from None
    try:
        yield
    finally:
        lock.release()


def slug(text: str) -> str:
    return re.sub(r"[^\w.=,-]+", "_", text).strip("._")[:80] or "_"


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
