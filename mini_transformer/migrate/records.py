"""A stored file of any format, as today's record. What this says of a released format must never change."""

import json
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from mini_transformer.config.limits import require_small_yaml
from mini_transformer.config.schema import Config, Settings, flatten
from mini_transformer.config.typed import literal, to_config
from mini_transformer.errors import InputError, first_line

FORMAT = 4

# The value of a key that a stored config lacks, whatever today's default is. A new key gets a line in format 1,
# with the value that reproduces how things were without it. A run's name leaves out the keys that have format 1's
# value, so neither a new key nor a new default can rename a stored run, or make one pass for another.
ORIGINAL_DEFAULTS = flatten(
    {
        "ffn": {
            **{"name": "gelu", "module": None, "ratio": 4, "match": "params", "hidden": None, "multiple_of": None},
            **{"bias": None, "dropout": None, "shared": False, "layers": None, "hidden_dropout": 0.0},
            **{"expert": "swiglu", "experts": 4, "top_k": 2, "balance": 0.001, "init": "standard"},
        },
        "model": {"dropout": 0.0},
        "arch": {
            "attention": "standard",
            "parallel": False,
            "macaron": False,
            "local_mixing": False,
            "norm_position": "pre",
            "base_width": None,
        },
        "data": {
            **{"path": None, "val_path": None, "test_path": None, "hub": None, "subset": None, "cache_dir": None},
            "revision": None,
            **{"column": "text", "lines": False, "encoding": "utf-8", "max_tokens": None},
            **{"val_fraction": 0.05, "test_fraction": 0.05, "read_as_format_1": True, "split_copies": True},
            "split_lists": True,
        },
        "tokenizer": {"vocab_size": None, "name": None},
        "optim": {
            **{"warmup": 0.05, "schedule": "wsd", "decay": 0.5, "final_lr": 0.0},
            **{"beta1": 0.9, "beta2": 0.95, "momentum": 0.9, "weight_decay": 0.0},
            **{"clip": 1.0, "adaptive_clip": False, "skip_spikes": False, "z_loss": 0.0},
        },
        "train": {
            **{"steps": 500, "batch_size": 8, "micro_batch_size": None, "checkpoint_every": 250},
            **{"eval_every": 100, "eval_tokens": None, "eval_by_context": True},
            **{"activation_checkpointing": False, "diagnostics": True, "cuda_graph": "auto", "deterministic": False},
        },
        "wandb": {"mode": "disabled", "project": "mini-transformer", "group": None},
        **{"seed": 0, "device": "auto", "precision": "auto", "compile": "auto"},
        **{"run_dir": None, "overwrite": False, "init_from": None, "trust_code": False},
    }
)
_SINCE_2 = {"train.eval_by_context": False, "train.deterministic": True, "data.read_as_format_1": False}
DEFAULTS_BY_FORMAT = {1: ORIGINAL_DEFAULTS} | dict.fromkeys((2, 3, 4), ORIGINAL_DEFAULTS | _SINCE_2)
DEFAULTS = DEFAULTS_BY_FORMAT[FORMAT]

FORMAT_1_VARIANTS = (
    *("relu", "gelu", "gelu_tanh", "silu", "relu2", "xielu", "polynorm", "linear", "none"),
    *("glu", "bilinear", "reglu", "geglu", "swiglu", "swiglu_clamped", "moe"),
)


def stored_settings(folder: Path) -> Settings:
    """All the settings of the run in `folder`. They are data: nothing in them is expanded, and they grant nothing."""
    format, path = _read(folder / "run.json")["format"], folder / "config.yaml"
    require_small_yaml(path)
    try:
        if not isinstance(tree := yaml.safe_load(path.read_bytes()), dict):
            raise InputError(f"{path} is empty, or holds no settings. Restore it, or redo the run.")
        settings = DEFAULTS_BY_FORMAT[format] | flatten(tree)
    except (OSError, KeyError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}. Restore it, or redo the run.") from None
    if format == 1 and settings["ffn.name"] == "moe" and settings["ffn.top_k"] == 1:
        settings.setdefault("ffn.options.normalise", True)
    if settings["precision"] == "auto" and (folder / "result.json").exists():  # format 4 stores what `auto` meant
        settings["precision"] = read_json(folder / "result.json").get("precision", "auto")
    settings |= {"run_dir": None, "overwrite": False, "trust_code": False}
    return literal(settings)


def restore(folder: Path) -> Config:
    """A study asks for each run's config many times, so it is parsed again only if the files have changed."""
    try:
        files = tuple((folder / name).read_bytes() for name in ("run.json", "config.yaml"))
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Restore it, or redo the run.") from None
    return _restore(folder, files, (folder / "result.json").exists())


@lru_cache(maxsize=1024)
def _restore(folder: Path, files: tuple[bytes, ...], has_result: bool) -> Config:
    settings = stored_settings(folder)
    try:
        return to_config(settings)
    except InputError as error:
        raise InputError(f"In {folder / 'config.yaml'}: {error}") from None


def read_json(path: Path) -> Any:
    """A stored file with today's fields. `format` still says which format wrote it."""
    stored = _read(path)
    if stored["format"] == FORMAT or path.name not in _UPGRADES:
        return stored
    try:
        return stored | _UPGRADES[path.name](stored, path.parent)
    except (KeyError, TypeError, AttributeError):
        raise damaged(path) from None


def damaged(path: Path) -> InputError:
    return InputError(f"{path} is damaged, or not one of mini-transformer's. Restore or move it.")


def _read(path: Path) -> Any:
    try:
        stored = json.loads(path.read_bytes())
        newer = stored["format"] > FORMAT
    except (ValueError, KeyError, TypeError):
        raise damaged(path) from None
    if newer:
        raise InputError(f"{path} has format {stored['format']}; this release reads up to {FORMAT}. Upgrade it.")
    return stored


def _run(about: Settings, folder: Path) -> Settings:
    if "command" in about:
        return {}
    new = {"init_from": about.get("init_from"), "maths": None, "ffn": about.get("witness"), **_code(about, folder)}
    if about["format"] == 1 and (folder / "config.yaml").exists():  # it took a digest of built-in variants too
        ffn = restore(folder).ffn
        if {ffn.name, ffn.expert} <= set(FORMAT_1_VARIANTS):
            new["variant"] = None
    return new


def _code(stored: Settings, folder: Path) -> Settings:
    if not (code := stored.get("code")):
        return {"code": None}
    return {
        "code": {
            **{key: code[key] for key in ("digest", "places", "files")},
            "entries": {code["entry"]: code["module"]},
            "names": [*code.get("names", []), *(f"score:{name}" for name in code.get("score_digests", {}))],
        },
        "module_values": code["values"],
    }


def _study(record: Settings, folder: Path) -> Settings:
    results = (folder / run["run_dir"] / "result.json" for run in record["runs"])
    first: Settings = next((_read(path) for path in results if path.exists()), {})
    return {
        "eval_by_context": record.get("eval_by_context", True),
        "tuning": record.get("tuning", "grid"),
        "precision": first.get("precision"),
        "metric": _score(record.get("metric", {})),
        "scores": list(map(_score, record.get("scores", []))),
    }


def _score(score: Settings) -> Settings:
    return {key: value for key, value in score.items() if key != "digest"}


def _scores(stored: Settings, folder: Path) -> Settings:
    """A score had a value for each version of its code. The one that the run's study reports comes last, and wins."""
    study = folder.parent.parent / "study.json"
    reported = _read(study).get("scores", []) if study.exists() else []
    rows = sorted(stored["scores"], key=lambda row: row["score"] in reported)
    return {"scores": [row | {"score": _score(row["score"])} for row in rows]}


def _report(manifest: Settings, folder: Path) -> Settings:
    """A file of the user's that has a name which reports use today is kept, as an edited one is."""
    beside = [*folder.glob("scores.*"), *folder.glob("figures/*.png")] if manifest["format"] < 3 else []
    return {"files": {path.relative_to(folder).as_posix(): [] for path in beside} | manifest["files"]}


def has_unlisted_report(folder: Path) -> bool:
    """Format 1 kept no list of a report's files."""
    page = folder / "report.html"
    is_ours = page.is_file() and b"mini-transformer report</title>" in page.read_bytes()
    return is_ours or (folder / "study.json").exists()


# By a file's name, the fields to give it.
_UPGRADES: dict[str, Callable[[Settings, Path], Settings]] = {
    "run.json": _run,
    "code.json": _code,
    "study.json": _study,
    "scores.json": _scores,
    ".report.json": _report,
    "witness.json": lambda stored, folder: {"ffn": stored["witness"]},
    "meta.json": lambda meta, folder: {"checksum": meta.get("checksum")},
}
