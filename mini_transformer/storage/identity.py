"""What decides a run's result."""

from dataclasses import asdict
from typing import Any

from mini_transformer.config.schema import Config, digest, flatten
from mini_transformer.config.typed import schema_defaults
from mini_transformer.storage.files import slug
from mini_transformer.storage.records import Row

# Keys that do not decide the result. Data and tokenizer are stood for by the tokens, ffn.module by the source.
INCIDENTAL = (
    *("data.", "tokenizer.", "wandb.", "ffn.module", "device", "compile", "run_dir", "overwrite"),
    *("train.micro_batch_size", "train.eval_every", "train.checkpoint_every"),
    *("train.activation_checkpointing", "train.diagnostics"),
)


def decisive(config: Config) -> dict[str, Any]:
    """The settings that decide a run's result."""
    settings = {key: value for key, value in flatten(asdict(config)).items() if not key.startswith(INCIDENTAL)}
    ratios = config.ratios
    return settings | {"ffn.ratio": ratios[0] if len(set(ratios)) == 1 else ratios}


def settings_digest(config: Config, *more: object) -> str:
    """Leaves out keys at their schema default, so that a key added by a later release changes no folder's name."""
    defaults = schema_defaults(Config)
    changed = {key: value for key, value in decisive(config).items() if value != defaults[key]}
    return digest({key: float(value) if type(value) is int else value for key, value in changed.items()}, *more)[:8]


def run_name(config: Config, identity: Row) -> str:
    shape = f"{config.model.n_layers}x{config.model.d_model}"
    return f"{slug(config.ffn.name)}-{shape}-lr{config.optim.lr:g}-s{config.seed}-{settings_digest(config, identity)}"
