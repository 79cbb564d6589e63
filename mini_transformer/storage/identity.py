"""A run's key: its settings, tokens, tokenizer and starting weights. Nothing else hashes a config."""

from dataclasses import asdict
from typing import NamedTuple

from mini_transformer.config.schema import Config, Settings, digest, flatten, schema_defaults
from mini_transformer.config.typed import COMMAND_KEYS
from mini_transformer.storage.files import slug

# Keys that do not decide the result, or that a field of `Inputs` stands for.
IGNORED_KEYS = (
    *("data.", "tokenizer.", "wandb.", "ffn.module", "init_from", "device", "compile", *COMMAND_KEYS),
    *("train.micro_batch_size", "train.eval_every", "train.checkpoint_every"),
    *("train.activation_checkpointing", "train.diagnostics", "train.cuda_graph", "train.deterministic"),
)
DEFAULTS = schema_defaults(Config) | {"ffn.init": "standard"}  # as `deciding_settings` gives them


class Inputs(NamedTuple):
    """Digests of what a run reads."""

    data: str  # the tokens
    tokenizer: str
    init_from: str | None  # the starting weights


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
