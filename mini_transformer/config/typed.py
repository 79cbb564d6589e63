"""From YAML and dotted keys to a checked dataclass, through OmegaConf."""

import re
from dataclasses import asdict, fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from mini_transformer.config.checks import validate
from mini_transformer.config.schema import Config, flatten
from mini_transformer.errors import InputError, first_line, unknown

T = TypeVar("T")
Settings = dict[str, Any]  # a dotted key with its value, or a group with the name of a preset

GROUPS = ("model", "arch", "data", "tokenizer", "optim", "experiment")
# Hydra's grammar would trip over the spaces, accents, commas and brackets in these, so they are taken as typed.
TEXT_KEYS = (
    *("data.path", "data.val_path", "data.test_path", "data.hub", "data.subset", "data.column", "data.cache_dir"),
    *("tokenizer.name", "ffn.module", "run_dir", "wandb.project", "wandb.group"),
    *("experiment", "study", "study.dir", "study.name", "study.baseline"),
)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        tree = OmegaConf.to_container(OmegaConf.load(path))
    except (OSError, UnicodeError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise InputError(f"Cannot read {path}: {' '.join(str(error).split())}") from None
    if not isinstance(tree, dict):
        raise InputError(f"{path} must hold `key: value` lines.")
    return cast(dict[str, Any], tree)


def restore(path: Path) -> Config:
    """A stored config. Keys that came after it was written take their defaults."""
    return finish_config(structure(Config, flatten(read_yaml(path))))


def to_yaml(config: Config) -> str:
    return yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True)


@cache
def schema_defaults(schema: type) -> Settings:
    """Every key of a schema, with "???" where it has no default."""
    defaults = cast(Settings, OmegaConf.to_container(OmegaConf.structured(schema)))
    for section in fields(schema):
        if isinstance(section.type, type) and is_dataclass(section.type):
            defaults |= flatten({section.name: schema_defaults(section.type)})
            del defaults[section.name]
    return defaults


def structure(schema: type[T], values: Settings, prefix: str = "") -> T:
    """Check values against a fresh schema, which catches the keys that Hydra's `+` would let through."""
    keys = schema_defaults(cast(Any, schema))
    node = OmegaConf.structured(schema)
    for section in fields(cast(Any, schema)):
        if is_dataclass(section.type):
            node[section.name] = OmegaConf.structured(section.type)
    for key, value in values.items():
        if key not in keys:
            raise unknown("key", prefix + key, [prefix + k for k in (*keys, *(() if prefix else (*GROUPS, "ffn")))])
        if isinstance(value, float) and value.is_integer():
            value = int(value)  # train.steps=1e3
        if prefix + key in TEXT_KEYS and isinstance(value, str):
            value = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)  # text, not an interpolation
        try:
            OmegaConf.update(node, key, value, merge=False)
        except OmegaConfBaseException as error:
            raise InputError(f"{prefix}{key}={value} is not valid: {first_line(error)}.") from None
    try:
        return cast(T, OmegaConf.to_object(node))
    except MissingMandatoryValue as error:
        raise InputError(f"This config needs a value for {error.full_key}. Add {error.full_key}=...") from None
    except OmegaConfBaseException as error:
        raise InputError(f"{prefix}{error.full_key} is not valid: {first_line(error)}.") from None


def finish_config(config: Config) -> Config:
    config.compile = config.compile.lower()
    if config.tokenizer.name and config.tokenizer.kind == "bpe":
        config.tokenizer.kind, config.tokenizer.vocab_size = "pretrained", None
    validate(config)
    return config
