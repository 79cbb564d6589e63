"""What each stored format meant. This file is a record: add to it, and change nothing that it says."""

import json
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from mini_transformer.config.limits import require_small_yaml
from mini_transformer.config.schema import Config, Settings, flatten
from mini_transformer.config.typed import literal, to_config
from mini_transformer.errors import InputError, first_line

FORMAT = 3

# The value of a key that a stored config lacks, whatever today's default is. A new key gets a line in format 1,
# with the value that reproduces how things were without it. A run's name leaves out the keys that have format 1's
# value, so neither a new key nor a new default can rename a stored run, or make one pass for another.
_FORMAT_1 = flatten(
    {
        "ffn": {
            **{"name": "gelu", "module": None, "ratio": 4, "match": "params", "hidden": None, "multiple_of": None},
            **{"bias": None, "dropout": None, "shared": False, "layers": None, "hidden_dropout": 0.0},
            **{"expert": "swiglu", "experts": 4, "top_k": 2, "balance": 0.001, "init": "standard"},
        },
        "model": {"dropout": 0.0},
        "arch": {
            "parallel": False,
            "macaron": False,
            "local_mixing": False,
            "norm_position": "pre",
            "base_width": None,
        },
        "data": {
            **{"path": None, "val_path": None, "test_path": None, "hub": None, "subset": None, "cache_dir": None},
            **{"column": "text", "lines": False, "encoding": "utf-8", "max_tokens": None},
            **{"val_fraction": 0.05, "test_fraction": 0.05, "read_as_format_1": True, "split_copies": True},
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
_FORMAT_2 = _FORMAT_1 | {"train.eval_by_context": False, "train.deterministic": True, "data.read_as_format_1": False}
MEANT = {1: _FORMAT_1, 2: _FORMAT_2, 3: _FORMAT_2}

FORMAT_1_VARIANTS = (
    *("relu", "gelu", "gelu_tanh", "silu", "relu2", "xielu", "polynorm", "linear", "none"),
    *("glu", "bilinear", "reglu", "geglu", "swiglu", "swiglu_clamped", "moe"),
)


def stored_settings(folder: Path) -> Settings:
    """All the settings of the run in `folder`. They are data: nothing in them is expanded, and they grant nothing."""
    format, path = read_json(folder / "run.json")["format"], folder / "config.yaml"
    require_small_yaml(path)
    try:
        if not isinstance(tree := yaml.safe_load(path.read_bytes()), dict):
            raise InputError(f"{path} is empty, or holds no settings. Restore it, or redo the run.")
        settings = MEANT[format] | flatten(tree)
    except (OSError, KeyError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}. Restore it, or redo the run.") from None
    if format == 1 and settings["ffn.name"] == "moe" and settings["ffn.top_k"] == 1:
        settings.setdefault("ffn.options.normalise", True)
    settings |= {"run_dir": None, "overwrite": False, "trust_code": False}
    return literal(settings)


def restore(folder: Path) -> Config:
    """A study asks for each run's config many times, so it is parsed again only if the files have changed."""
    try:
        files = tuple((folder / name).read_bytes() for name in ("run.json", "config.yaml"))
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Restore it, or redo the run.") from None
    return _restore(folder, files)


@lru_cache(maxsize=1024)
def _restore(folder: Path, files: tuple[bytes, ...]) -> Config:
    settings = stored_settings(folder)
    try:
        return to_config(settings)
    except InputError as error:
        raise InputError(f"In {folder / 'config.yaml'}: {error}") from None


def read_json(path: Path) -> Any:
    """A stored file that carries a format version."""
    try:
        stored = json.loads(path.read_bytes())
        newer = stored["format"] > FORMAT
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged, or not one of mini-transformer's. Restore or move it.") from None
    if newer:
        raise InputError(f"{path} has format {stored['format']}; this release reads up to {FORMAT}. Upgrade it.")
    return stored
