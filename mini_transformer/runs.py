"""The run folder, which is the record of a run: its name, its lock, atomic writes and reading. No torch."""

import json
import math
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mini_transformer import __version__
from mini_transformer.compose import restore, schema_defaults, to_yaml
from mini_transformer.config import Config, decisive, digest, flatten
from mini_transformer.errors import InputError

FORMAT = 1
Row = dict[str, Any]
# All that a run writes, in the order in which overwrite=true removes it.
OWN_FILES = (
    *("result.json", "checkpoint-????????.safetensors", "model.safetensors", "metrics.jsonl", "events.jsonl"),
    *("probes.jsonl", "curves.png", "probes.png", "tokenizer.json", "config.yaml"),
)


class Result(dict[str, Any]):
    """result.json. Its keys can also be read as attributes."""

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(key)
        return self[key]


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
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            with partial.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def read_json(path: Path) -> Row:
    """A stored file that carries a format version."""
    try:
        stored = json.loads(path.read_bytes())
        newer = stored["format"] > FORMAT
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged, or not one of mini-transformer's. Restore or move it.") from None
    if newer:
        raise InputError(f"{path} has format {stored['format']}; this release reads up to {FORMAT}. Upgrade it.")
    return stored


def read_rows(path: Path) -> list[Row]:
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


def settings_digest(config: Config, *more: object) -> str:
    """Leaves out keys at their schema default, so that a key added by a later release changes no folder's name."""
    defaults = schema_defaults(Config)
    changed = {key: value for key, value in decisive(config).items() if value != defaults[key]}
    return digest({key: float(value) if type(value) is int else value for key, value in changed.items()}, *more)[:8]


def run_name(config: Config, identity: Row) -> str:
    shape = f"{config.model.n_layers}x{config.model.d_model}"
    return f"{slug(config.ffn.name)}-{shape}-lr{config.optim.lr:g}-s{config.seed}-{settings_digest(config, identity)}"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()

    @cached_property
    def about(self) -> Row:
        """run.json: what, beside the config, the run was started with."""
        if not (self.path / "run.json").is_file():
            raise InputError(f"{self.path} is not a run folder: it has no run.json.")
        return read_json(self.path / "run.json")

    @cached_property
    def config(self) -> Config:
        return restore(self.path / "config.yaml")

    @property
    def result(self) -> Result | None:
        path = self.path / "result.json"
        return Result(read_json(path), run_dir=str(self.path)) if path.exists() else None

    @property
    def ended(self) -> bool:
        result = self.result
        return result is not None and result["status"] != "interrupted"

    @property
    def metrics(self) -> list[Row]:
        return read_rows(self.path / "metrics.jsonl")

    @property
    def events(self) -> list[Row]:
        return read_rows(self.path / "events.jsonl")

    @property
    def probes(self) -> list[Row]:
        return read_rows(self.path / "probes.jsonl")

    @property
    def checkpoints(self) -> dict[int, Path]:
        """By step, oldest first."""
        paths = sorted(self.path.glob("checkpoint-" + "[0-9]" * 8 + ".safetensors"))
        return {int(path.stem.removeprefix("checkpoint-")): path for path in paths}

    def claim(self, config: Config, identity: Row, built_in: bool) -> None:
        """Make this the folder of the given run, or refuse. The caller holds the lock."""
        own = [path for pattern in OWN_FILES for path in self.path.glob(pattern)]
        if own and not (self.path / "run.json").exists():
            raise InputError(f"{self.path} is not a run folder but holds a {own[0].name}. Choose another run_dir.")
        if config.overwrite or not own:
            for path in own:
                path.unlink()
            about = {"format": FORMAT, "version": __version__, "id": uuid.uuid4().hex[:12], **identity}
            write_atomic(self.path / "run.json", to_json(about, 2))
        elif differences := self._differences(config, identity, built_in):
            raise InputError(
                f"{self.path} holds a different run: {'; '.join(differences)}. "
                "Choose another run_dir, or add overwrite=true to replace it."
            )
        for path in [path for pattern in OWN_FILES for path in self.path.glob(f".{pattern}.partial")]:
            path.unlink()
        if not self.ended:
            write_atomic(self.path / "config.yaml", to_yaml(replace(config, run_dir=None, overwrite=False)))

    def _differences(self, config: Config, identity: Row, built_in: bool) -> list[str]:
        about, old, new = self.about, decisive(self.config), decisive(config)
        if any(about[key] != identity[key] for key in ("data", "tokenizer")):
            for settings, source in (old, self.config), (new, config):
                settings |= flatten({"data": asdict(source.data), "tokenizer": asdict(source.tokenizer)})
            old["the data fingerprint"], new["the data fingerprint"] = (
                f"{source['data']}/{source['tokenizer']}" for source in (about, identity)
            )
        # Tests hold the formulas of built-in variants, so a later release may reword their source.
        if old["ffn.name"] == new["ffn.name"] and not (built_in and about["version"] != __version__):
            old["the variant's source"], new["the variant's source"] = about["variant"], identity["variant"]
        return [f"{key} is {old[key]} there and {new[key]} here" for key in new if old[key] != new[key]]

    def append(self, name: str, rows: Iterable[Row], durable: bool = False) -> None:
        with writing(self.path / name), (self.path / name).open("a") as file:
            file.writelines(to_json(row) + "\n" for row in rows)
            if durable:
                file.flush()
                os.fsync(file.fileno())

    def rewrite(self, name: str, rows: Iterable[Row]) -> None:
        write_atomic(self.path / name, "".join(to_json(row) + "\n" for row in rows))

    def rewind(self, step: int) -> None:
        """Drop what was logged after `step`, so that resuming from there doubles no row."""
        metrics = self.metrics[:step]
        if len(metrics) < step:
            raise InputError(
                f"{self.path / 'metrics.jsonl'} has {len(metrics)} rows, but the checkpoint is at step {step}. "
                "Restore the file, or add overwrite=true to start again."
            )
        (self.path / "result.json").unlink(missing_ok=True)
        self.rewrite("metrics.jsonl", metrics)
        self.rewrite("probes.jsonl", [row for row in self.probes if row["step"] <= step])
