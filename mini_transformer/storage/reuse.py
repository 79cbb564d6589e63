"""A run's key, and the search for the stored run that stands for a new one. Nothing else hashes a config."""

import glob
import itertools
import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Protocol

from mini_transformer.config.schema import Config, Settings, digest, flatten, schema_defaults
from mini_transformer.config.values import COMMAND_KEYS
from mini_transformer.errors import InputError
from mini_transformer.storage.files import slug
from mini_transformer.storage.folder import RunFolder
from mini_transformer.storage.records import Inputs

# Keys that do not decide the result, or that a field of `Inputs` stands for.
IGNORED_KEYS = (
    *("data.", "tokenizer.", "wandb.", "ffn.module", "init_from", "device", "compile", *COMMAND_KEYS),
    *("train.micro_batch_size", "train.eval_every", "train.checkpoint_every"),
    *("train.activation_checkpointing", "train.diagnostics", "train.cuda_graph", "train.deterministic"),
)
DEFAULTS = schema_defaults(Config) | {"ffn.init": "standard"}  # as `deciding_settings` gives them


def deciding_settings(config: Config) -> Settings:
    """The settings that decide a run's result."""
    settings = {key: value for key, value in flatten(asdict(config)).items() if not key.startswith(IGNORED_KEYS)}
    ratios = config.ratios
    return settings | {
        "ffn.ratio": ratios[0] if len(set(ratios)) == 1 else ratios,
        "ffn.init": config.ffn.init or "standard",
    }


def run_key(config: Config, inputs: Inputs | str) -> str:
    """Settings at their defaults are left out, so that a new key renames nothing."""
    stated = {key: value for key, value in deciding_settings(config).items() if (key, value) not in DEFAULTS.items()}
    return digest({key: float(value) if type(value) is int else value for key, value in stated.items()}, inputs)


def study_name(name: str, shared: Config, data: str) -> str:
    """It follows from what the arms share, so that a study that gains an arm or a seed finds its runs."""
    return f"{slug(name)}-{run_key(shared, data)[:8]}"


def differences(stored: Config, stored_inputs: Inputs, config: Config, inputs: Inputs) -> list[str]:
    """Says how the keys of two runs differ. The list is empty if they do not."""
    old, new = deciding_settings(stored), deciding_settings(config)
    if old["precision"] == "auto":  # it was killed before it recorded what that meant
        old["precision"] = new["precision"]
    if (stored_inputs.data, stored_inputs.tokenizer) != (inputs.data, inputs.tokenizer):
        for settings, source, read in (old, stored, stored_inputs), (new, config, inputs):
            settings |= flatten({"data": asdict(source.data), "tokenizer": asdict(source.tokenizer)})
            settings["the hash of the tokens"] = f"{read.data}/{read.tokenizer}"
    old["the hash of init_from"], new["the hash of init_from"] = stored_inputs.init_from, inputs.init_from
    return [
        f"{key} is {old.get(key)} there and {new.get(key)} here" for key in old | new if old.get(key) != new.get(key)
    ]


class WantedRun(Protocol):
    @property
    def prefix(self) -> str:
        """How the name of its folder begins, whatever code made it."""

    @property
    def key(self) -> str:
        """A hash of its settings and inputs."""

    @property
    def code_hash(self) -> str: ...

    def differences(self, folder: RunFolder) -> list[str]:
        """How a stored run differs in its settings and inputs."""

    def code_change(self, folder: RunFolder) -> str | None:
        """How a stored run differs in its code."""


def find_run(wanted: WantedRun, parent: Path, any_code: bool) -> RunFolder | None:
    """A run of today's code comes first, and then the newest."""
    paths = parent.glob(f"{glob.escape(wanted.prefix)}-*/run.json")
    of_other_code = []
    for path in sorted(paths, key=os.path.getmtime, reverse=True):
        folder = RunFolder(path.parent)
        with suppress(InputError):  # a neighbour that is damaged, or of a later format
            if folder.is_claimed and not wanted.differences(folder):
                if not wanted.code_change(folder):
                    return folder
                if folder.ended or folder.checkpoints:
                    of_other_code.append(folder)
    return of_other_code[0] if any_code and of_other_code else None


def new_folder(wanted: WantedRun, parent: Path) -> RunFolder:
    """The name gets a number if it is taken, as it is when only a file that the code reads has changed."""
    name = f"{wanted.prefix}-{digest(wanted.key, wanted.code_hash)[:8]}"
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    folders = (RunFolder(parent / name) for name in names)
    return next(
        one for one in folders if not one.is_claimed or not (wanted.differences(one) or wanted.code_change(one))
    )
