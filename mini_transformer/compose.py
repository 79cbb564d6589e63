"""From overrides and YAML to a typed Config. No Hydra or OmegaConf object travels past this file."""

import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import asdict, fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from mini_transformer.config import Config, flatten, validate
from mini_transformer.errors import InputError, first_line, unknown

T = TypeVar("T")
Settings = dict[str, Any]  # a dotted key with its value, or a group with the name of a preset

_PACKAGE = Path(__file__).parent
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"  # wheel or clone
GROUPS = ("model", "arch", "data", "tokenizer", "optim", "experiment")
# Hydra's grammar would trip over the spaces, accents, commas and brackets in these, so they are taken as typed.
TEXT_KEYS = (
    *("data.path", "data.val_path", "data.test_path", "data.hub", "data.subset", "data.column", "data.cache_dir"),
    *("tokenizer.name", "ffn.module", "run_dir", "wandb.project", "wandb.group"),
    *("experiment", "study", "study.dir", "study.name", "study.baseline"),
)


def load_config(overrides: Sequence[str] = (), config_dir: str | None = None) -> Config:
    """The config for overrides as typed on the command line, such as `["ffn=swiglu", "train.steps=1e3"]`."""
    return build(parse(overrides), config_dir)


def parse(overrides: Sequence[str]) -> Settings:
    return sweep(overrides, multirun=False)[0]


def sweep(overrides: Sequence[str], multirun: bool) -> list[Settings]:
    """The settings of each job: one job, or in a multirun every combination of the swept values."""
    axes = {}
    for override in overrides:
        key, equals, text = override.lstrip("+").partition("=")
        if not equals:
            raise InputError(f"'{override}' is not an override. Write key=value, such as ffn=swiglu.")
        axes[key] = _values(key, text, multirun)
    return [dict(zip(axes, values)) for values in itertools.product(*axes.values())]


def _values(key: str, text: str, multirun: bool) -> list[Any]:
    if key in TEXT_KEYS and text != "null":
        if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
            return [text[1:-1]]
        swept = multirun and key != "run_dir" and not os.path.exists(os.path.expanduser(text))
        return [*text.split(",")] if swept else [text]
    try:
        override = OverridesParser.create().parse_override(f"value={text}")
    except HydraException:
        raise InputError(f"Cannot read the value in {key}={text}. If it is text, put it in quotes.") from None
    if not override.is_sweep_override():
        return [override.value()]
    if not multirun or not override.is_discrete_sweep():
        raise InputError(f"{key}={text} is a sweep. Run `train -m` with a list of values, or give one value.")
    return [value.text if isinstance(value, QuotedString) else value for value in override.sweep_iterator()]


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        tree = OmegaConf.to_container(OmegaConf.load(path))
    except (OSError, UnicodeError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise InputError(f"Cannot read {path}: {' '.join(str(error).split())}") from None
    if not isinstance(tree, dict):
        raise InputError(f"{path} must hold `key: value` lines.")
    return cast(dict[str, Any], tree)


def presets(group: str, config_dir: str | None) -> dict[str, Path]:
    folders = [Path(config_dir), CONFIGS] if config_dir else [CONFIGS]
    return {path.stem: path for folder in folders for path in sorted((folder / group).glob("*.yaml"))}


def layer(file: Settings, typed: Settings) -> Settings:
    """Typed settings over a file's. A typed preset replaces all that the file says about its group."""
    replaced = set(typed) & set(GROUPS)
    kept = {key: value for key, value in file.items() if key.split(".")[0] not in replaced}
    return {key: value for key, value in kept.items() if key not in typed} | typed


def build(settings: Settings, config_dir: str | None = None) -> Config:
    settings = dict(settings)
    if str(settings.get("experiment")).lower().endswith((".yaml", ".yml")):
        file = flatten(read_yaml(Path(settings.pop("experiment")).expanduser()))
        settings = layer(file, settings)
    chosen = tuple((group, str(settings[group])) for group in GROUPS if settings.get(group) is not None)
    values = dict(_compose(chosen, config_dir))
    for key, value in settings.items():
        if key not in GROUPS:
            values["ffn.name" if key == "ffn" else key] = value
    return _finish(structure(Config, values))


def restore(path: Path) -> Config:
    """A stored config. Keys that came after it was written take their defaults."""
    return _finish(structure(Config, flatten(read_yaml(path))))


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


def _compose(chosen: tuple[tuple[str, str], ...], config_dir: str | None) -> Settings:
    for group, name in chosen:
        if name not in presets(group, config_dir):
            raise unknown(group, name, presets(group, config_dir))
    overrides = [f"{group}='{name}'" for group, name in chosen]
    if config_dir:
        folder = QuotedString(f"file://{Path(config_dir).resolve()}", Quote.single).with_quotes()
        overrides.append(f"hydra.searchpath=[{folder}]")
    try:
        with initialize_config_dir(str(CONFIGS), version_base="1.3"):
            return flatten(cast(Settings, OmegaConf.to_container(compose("config", overrides))))
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise InputError(f"Cannot compose the config: {first_line(error)}.") from None


def _finish(config: Config) -> Config:
    config.compile = config.compile.lower()
    if config.tokenizer.name and config.tokenizer.kind == "bpe":
        config.tokenizer.kind, config.tokenizer.vocab_size = "pretrained", None
    validate(config)
    return config
