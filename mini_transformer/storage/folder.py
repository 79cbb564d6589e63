"""The run folder, which is the record of a run."""

import os
import shutil
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property, lru_cache
from pathlib import Path
from typing import cast

from mini_transformer import __version__
from mini_transformer.config.schema import Config, Settings, changed
from mini_transformer.config.values import COMMAND_KEYS, stored_settings, to_config, to_yaml
from mini_transformer.errors import InputError
from mini_transformer.formats import damaged, read_json
from mini_transformer.storage.code import CODE_FOLDER, Code
from mini_transformer.storage.files import read_rows, to_json, write_atomic, write_record, writing
from mini_transformer.storage.records import Details, Event, Inputs, Probe, Result, Score, StepRow

FAILURE = "failure.log"  # why the last attempt at the run raised an error or was killed
RAISED_MARK = ".raised"  # says that the error was the run's own, and so would come again
READS = "reads.json"  # the files that a user's variant read
SCORES = "scores.json"
LOGITS = "logits.json"  # a few logits of the final model, by which other code is noticed
DETAILS = "details.json"
DIAGNOSIS = "diagnosis.png"  # what `diagnose` drew
OUTPUT = "output.log"  # what another trainer printed
# All that a run writes, in the order in which it is removed.
OWN_FILES = (
    *(FAILURE, "result.json", "checkpoint-????????.safetensors", "model.safetensors", "metrics.jsonl", "events.jsonl"),
    *("probes.jsonl", "curves.png", "probes.png", "tokenizer.json", "config.yaml", "witness.json", LOGITS, READS),
    *(SCORES, DETAILS, DIAGNOSIS, RAISED_MARK, CODE_FOLDER, f"{CODE_FOLDER}.[0-9]*"),
)
REPLACED = ".replaced"  # holds the run that overwrite=true replaces, until the new one has ended
# The tables that a report may write. Like the files above, they are never read as a user's text.
REPORT_TABLES = (
    *("table.md", "table.tex", "results.csv", "runs.csv"),
    *(f"{name}.{kind}" for name in ("ladder", "scores", "pairs", "checks", "learned") for kind in ("csv", "md", "tex")),
)


@lru_cache(maxsize=1024)
def _parse_config(folder: Path, *version: object) -> Config:
    """A study asks for each run's config many times. `version` changes whenever the answer may."""
    settings = stored_settings(folder)
    try:
        return to_config(settings)
    except InputError as error:
        raise InputError(f"In {folder / 'config.yaml'}: {error}") from None


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()

    @property
    def about(self) -> Settings:
        """run.json: what, beside the config, the run was started with."""
        if not (self.path / "run.json").is_file():
            raise InputError(f"{self.path} is not a run folder: it has no run.json.")
        return read_json(self.path / "run.json")

    @property
    def is_claimed(self) -> bool:
        return (self.path / "run.json").exists() and any(
            (self.path / name).exists() for name in ("config.yaml", OUTPUT)
        )

    @cached_property
    def config(self) -> Config:
        run_id = self.about.get("id")
        try:
            content = (self.path / "config.yaml").read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}. Restore it, or redo the run.") from None
        return _parse_config(self.path, run_id, content, (self.path / "result.json").exists())

    @property
    def inputs(self) -> Inputs:
        about = self.about
        if not about.keys() >= set(Inputs._fields):
            raise damaged(self.path / "run.json")
        return Inputs(*(about[field] for field in Inputs._fields))

    @property
    def code_hashes(self) -> list[str]:
        """One for each code that has trained it. There are several only after a resume with reuse=any_code."""
        return self.about["code_hashes"]

    @property
    def drawn_before(self) -> dict[str, int]:
        """For each order of batches, the windows that its starting weights had been trained on."""
        return self.about.get("drawn_before", {})

    @property
    def logits(self) -> list[float] | None:
        path = self.path / LOGITS
        return read_json(path)["logits"] if path.exists() else None

    @property
    def code(self) -> Code | None:
        manifest = self.about.get("code")
        return Code.read(self.path, manifest) if manifest else None

    @property
    def result(self) -> Result | None:
        path = self.path / "result.json"
        return Result(read_json(path), run_dir=str(self.path)) if path.exists() else None

    @property
    def widths(self) -> list[int] | None:
        """The width of each layer's FFN, once the run has a result."""
        if (result := self.result) is None:
            return None
        hidden = result.ffn_hidden
        return hidden if isinstance(hidden, list) else [hidden] * self.config.model.n_layers

    @property
    def reads(self) -> dict[str, str | None]:
        """A digest of each file that the user's code read. None is a file that it looked for in vain."""
        path = self.path / READS
        return read_json(path)["files"] if path.exists() else {}

    @property
    def scores(self) -> dict[Score, float | None]:
        """Those that have been measured. None is a score that does not apply, or was not finite."""
        path = self.path / SCORES
        return {Score(**row["score"]): row["value"] for row in read_json(path)["scores"]} if path.exists() else {}

    @cached_property
    def details(self) -> Details:
        """The stored diagnostics. They are empty if the run did not finish, or has none."""
        return cast(Details, read_json(self.path / DETAILS) if (self.path / DETAILS).exists() else {})

    def write_scores(self, scores: dict[Score, float | None]) -> None:
        rows = [{"score": asdict(score), "value": value} for score, value in scores.items()]
        write_record(self.path / SCORES, {"scores": rows})

    @property
    def status(self) -> str | None:
        result = self.result
        return result.status if result else None

    @property
    def ended(self) -> bool:
        return self.status not in (None, "interrupted")

    @property
    def failure(self) -> str | None:
        path = self.path / FAILURE
        return path.read_text("utf-8", "replace").strip() if path.exists() else None

    @property
    def raised(self) -> bool:
        """Whether its own error ended the last attempt, and not a kill or the machine."""
        return bool(self.failure) and ((self.path / RAISED_MARK).exists() or self.about.get("raised", False))

    def record_failure(self, reason: str, raised: bool = False) -> None:
        """Stores why the run failed, so that a report on the folder knows of the lost seed."""
        if (self.path / "run.json").exists() and not self.ended:
            with suppress(InputError, OSError):  # the failure may be a full disk
                (self.path / RAISED_MARK).unlink(missing_ok=True)
                write_atomic(self.path / FAILURE, reason + "\n")
                if raised:
                    write_atomic(self.path / RAISED_MARK, "")

    @property
    def metrics(self) -> list[StepRow]:
        return read_rows(self.path / "metrics.jsonl")

    @property
    def events(self) -> list[Event]:
        return read_rows(self.path / "events.jsonl")

    @property
    def probes(self) -> list[Probe]:
        return read_rows(self.path / "probes.jsonl")

    @property
    def checkpoints(self) -> dict[int, Path]:
        """The checkpoint files by step, oldest first."""
        paths = sorted(self.path.glob("checkpoint-" + "[0-9]" * 8 + ".safetensors"))
        return {int(path.stem.removeprefix("checkpoint-")): path for path in paths}

    @property
    def weights_file(self) -> Path:
        """The final model, or else the latest checkpoint."""
        final = self.path / "model.safetensors"
        if not final.exists() and not self.checkpoints:
            raise InputError(f"{self.path} holds no model: the run has saved no checkpoint. Train it further first.")
        return final if final.exists() else self.checkpoints[max(self.checkpoints)]

    def _own_files(self) -> list[Path]:
        return [path for pattern in OWN_FILES for path in self.path.glob(pattern)]

    def make_room(self, overwrite: bool) -> bool:
        """Whether a new run can begin here. If not, the folder holds a run. The caller holds the lock."""
        if self.is_claimed and self.failure and not self.checkpoints:  # it came to nothing
            self.discard()
        own = self._own_files()
        if own and not (self.path / "run.json").exists():
            raise InputError(f"{self.path} is not a run folder but holds a {own[0].name}. Choose another run_dir.")
        if own and overwrite:
            self._set_aside()
        for path in [path for pattern in OWN_FILES for path in self.path.glob(f".{pattern.rstrip('*')}*.partial")]:
            path.unlink()
        return overwrite or not own

    def begin(self, inputs: Inputs, code_hash: str, code: Code | None, drawn_before: dict[str, int]) -> None:
        self._write_about({"id": uuid.uuid4().hex[:12], "drawn_before": drawn_before}, inputs, [code_hash], code)

    def add_code(self, code_hash: str, code: Code | None) -> None:
        """Records that other code trains the run from here on. The earlier copy of the user's code gets a number."""
        if (copy := self.path / CODE_FOLDER).exists():
            with writing(copy):
                shutil.copytree(copy, f"{copy}.{len(self.code_hashes)}", dirs_exist_ok=True)
        if code:
            code.write(self.path)
        lasting = {"id": self.about["id"], "drawn_before": self.drawn_before}
        self._write_about(lasting, self.inputs, [*self.code_hashes, code_hash], code)

    def _write_about(self, lasting: Settings, inputs: Inputs, code_hashes: list[str], code: Code | None) -> None:
        about = {"version": __version__, **lasting, **inputs._asdict(), "code_hashes": code_hashes}
        write_record(self.path / "run.json", about | {"code": code.manifest if code else None})

    def prepare_to_train(self, config: Config, code: Code | None) -> None:
        (self.path / FAILURE).unlink(missing_ok=True)
        write_atomic(self.path / "config.yaml", to_yaml(changed(config, COMMAND_KEYS)))
        if code and self.about["code"] and not all((self.path / CODE_FOLDER / name).exists() for name in code.entries):
            code.write(self.path)

    def _set_aside(self) -> None:
        if (self.path / REPLACED / "run.json").exists() and not self.ended:
            self.discard()  # an unfinished replacement must not cost the original
        self.forget_replaced()
        (self.path / REPLACED).mkdir()
        for path in [*self._own_files(), self.path / "run.json"]:
            path.rename(self.path / REPLACED / path.name)

    def forget_replaced(self) -> None:
        shutil.rmtree(self.path / REPLACED, ignore_errors=True)

    def discard(self) -> None:
        """Removes a run that came to nothing, and brings back the one that it replaced."""
        for path in self._own_files():
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        (self.path / "run.json").unlink()
        for path in self.path.glob(f"{REPLACED}/*"):
            path.rename(self.path / path.name)
        self.forget_replaced()

    def append(self, name: str, rows: Iterable[Mapping[str, object]], durable: bool = False) -> None:
        with writing(self.path / name), (self.path / name).open("a") as file:
            file.writelines(to_json(row) + "\n" for row in rows)
            if durable:
                file.flush()
                os.fsync(file.fileno())

    def rewrite(self, name: str, rows: Iterable[Mapping[str, object]]) -> None:
        write_atomic(self.path / name, "".join(to_json(row) + "\n" for row in rows))

    def require_metrics(self, steps: int, remedy: str) -> list[StepRow]:
        """The first `steps` rows, which something else in the folder says there are."""
        metrics = self.metrics[:steps]
        if len(metrics) < steps:
            raise InputError(
                f"{self.path / 'metrics.jsonl'} has {len(metrics)} rows, but the run had reached step {steps}. "
                f"Restore the file, or {remedy}."
            )
        return metrics

    def rewind(self, step: int) -> None:
        """Drop what was logged after `step`, so that resuming from there doubles no row."""
        metrics = self.require_metrics(step, "add overwrite=true to start again")
        (self.path / "result.json").unlink(missing_ok=True)
        self.rewrite("metrics.jsonl", metrics)
        self.rewrite("probes.jsonl", [row for row in self.probes if row["step"] <= step])
