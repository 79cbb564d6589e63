"""The run folder, which is the record of a run."""

import os
import uuid
from collections.abc import Iterable
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path

from mini_transformer import __version__
from mini_transformer.config.schema import Config, flatten
from mini_transformer.config.typed import restore, to_yaml
from mini_transformer.errors import InputError
from mini_transformer.storage.files import FORMAT, read_json, read_rows, to_json, write_atomic, writing
from mini_transformer.storage.identity import decisive
from mini_transformer.storage.records import Result, Row

# All that a run writes, in the order in which overwrite=true removes it.
OWN_FILES = (
    *("result.json", "checkpoint-????????.safetensors", "model.safetensors", "metrics.jsonl", "events.jsonl"),
    *("probes.jsonl", "curves.png", "probes.png", "tokenizer.json", "config.yaml"),
)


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
