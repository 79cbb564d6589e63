"""Stored formats. `upgrade` turns a record of any released format into today's, as it is read.

No other file knows how the formats differ. What this one says of a released format must never change.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mini_transformer.errors import InputError

FORMAT = 5
Record = dict[str, Any]

# Config keys that format 1 lacked, each with the value that reproduces a run made without it.
ADDED_KEYS = {
    "ffn.layers": None,
    "ffn.hidden_dropout": 0.0,
    "ffn.gain": 1.0,
    "ffn.init": "standard",
    "arch.attention": "standard",
    "arch.macaron": False,
    "arch.local_mixing": False,
    "arch.norm_position": "pre",
    "arch.base_width": None,
    "data.revision": None,
    "train.cuda_graph": "auto",
    "train.deterministic": False,
    "init_from": None,
}
# A config or a study file may still have these. They are dropped as it is read.
REMOVED_KEYS = ("data.read_as_format_1", "data.split_copies", "data.split_lists", "train.eval_by_context")
REMOVED_STUDY_KEYS = ("tuning",)


def read_json(path: Path) -> Record:
    """Reads a stored JSON file as today's record. Its `format` still says which format wrote it."""
    try:
        record = json.loads(path.read_bytes())
        require_known_format(record["format"], path)
        return upgrade(record, record["format"], path)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError):
        raise damaged(path) from None


def require_known_format(format: int, path: Path) -> None:
    if format > FORMAT:
        raise InputError(f"{path} has format {format}; this release reads up to {FORMAT}. Upgrade it.")


def damaged(path: Path) -> InputError:
    return InputError(f"{path} is damaged, or not one of mini-transformer's. Restore or move it.")


def upgrade(record: Record, format: int, path: Path) -> Record:
    """Gives `record`, which was read from `path`, today's fields."""
    if "changed_late" in record:
        record = _late_changes_as_notes(record)
    if format == FORMAT or path.name not in _UPGRADES:
        return record
    return _UPGRADES[path.name](record, format, path.parent)


def _without(record: Record, *keys: str) -> Record:
    return {key: value for key, value in record.items() if key not in keys}


def _config(settings: Record, format: int, folder: Path) -> Record:
    settings = ADDED_KEYS | _without(settings, *REMOVED_KEYS)
    if format == 1 and settings["ffn.name"] == "moe" and settings["ffn.top_k"] == 1:
        settings.setdefault("ffn.options.normalise", True)
    if settings["precision"] == "auto" and (folder / "result.json").exists():  # format 4 stores what `auto` meant
        settings["precision"] = read_json(folder / "result.json").get("precision", "auto")
    return settings


def _run(about: Record, format: int, folder: Path) -> Record:
    about = about | {"raised": _raised(folder / "failure.log")}
    if "command" in about:
        return about | {"reading": None}
    # No code hashes to this. Runs of different variants' sources still differ in it.
    code_hashes = [f"unhashed {about['variant']}"]
    return {"init_from": None} | _code(about, format, folder) | {"code_hashes": code_hashes, "called_by_name": False}


def _raised(log: Path) -> bool:
    """Only its text says whether a failure was the run's own."""
    text = log.read_text("utf-8", "replace") if log.exists() else ""
    return bool(text) and not re.search(r"status -\d|status 137|the queue|time limit|Cannot write|f memory", text)


def _code(record: Record, format: int, folder: Path) -> Record:
    if format == 4 or not (code := record.get("code")):
        return {"code": None} | record
    scores = [f"score:{name}" for name in code.get("score_digests", {})]
    manifest = {key: code[key] for key in ("digest", "places", "files")}
    manifest |= {"entries": {code["entry"]: code["module"]}, "names": [*code.get("names", []), *scores]}
    return record | {"code": manifest}


def _result(result: Record, format: int, folder: Path) -> Record:
    config = folder / "config.yaml"
    if config.exists() and b"\n  diagnostics: false" in config.read_bytes():  # it counted 0 of what it did not record
        result["events"] = _without(result["events"], "spike", "outlier", "plateau", "rise", "overfit")
    if treatment := result.get("ffn_treatment"):
        treatment["notes"] = [{"code": _note_code(text), "fact": text} for text in treatment.get("notes", [])]
    return {"reuse": "same_code"} | result


def _note_code(text: str) -> str:
    return "ignores_width" if "ignores `hidden`" in text else "not_matched" if "is not matched" in text else "part"


def _study(record: Record, format: int, folder: Path) -> Record:
    record = {"tuning": "grid"} | _without(record, "eval_by_context", "lr_search")
    if format < 4:
        results = (folder / run["run_dir"] / "result.json" for run in record["runs"])
        record["precision"] = next((read_json(path).get("precision") for path in results if path.exists()), None)
        record["metric"] = _without(record.get("metric", {}), "digest")
        record["scores"] = [_without(score, "digest") for score in record.get("scores", [])]
    return record


def _late_changes_as_notes(study: Record) -> Record:
    """A study with this field did not repeat a win on a metric that was chosen late, so it keeps its caution."""
    changes = [change for change in study["changed_late"] if "margin" not in change]
    notes = [f"After results had been seen, {one} by hand, so a false verdict is likelier than 5%." for one in changes]
    return _without(study, "changed_late") | {"notes": [*notes, *study.get("notes", [])]}


def _scores(record: Record, format: int, folder: Path) -> Record:
    """A score had a value for each version of its code. The one that the run's study reports comes last, and wins."""
    study = folder.parent.parent / "study.json"
    reported = json.loads(study.read_bytes()).get("scores", []) if study.exists() else []
    rows = sorted(record["scores"], key=lambda row: row["score"] in reported)
    return record | {"scores": [row | {"score": _without(row["score"], "digest")} for row in rows]}


def _report(manifest: Record, format: int, folder: Path) -> Record:
    """Files whose names reports have used only since format 3 count as edited, and so are kept."""
    unlisted = [*folder.glob("scores.*"), *folder.glob("figures/*.png")] if format < 3 else []
    return manifest | {"files": {path.relative_to(folder).as_posix(): [] for path in unlisted} | manifest["files"]}


_UPGRADES: dict[str, Callable[[Record, int, Path], Record]] = {
    "config.yaml": _config,
    "run.json": _run,
    "code.json": _code,
    "result.json": _result,
    "study.json": _study,
    "scores.json": _scores,
    ".report.json": _report,
}
