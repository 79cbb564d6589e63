"""From overrides and YAML to a typed Config. No Hydra or OmegaConf object travels past this file."""

import itertools
import os
from collections.abc import Sequence
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mini_transformer.config.formats import read_json, stored_settings
from mini_transformer.config.schema import Config, Settings, flatten
from mini_transformer.config.typed import GROUPS, TEXT_KEYS, finish_config, read_yaml, structure
from mini_transformer.errors import InputError, first_line, unknown

_PACKAGE = Path(__file__).parents[1]
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"  # wheel or clone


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
        settings = layer(_experiment(Path(settings.pop("experiment")).expanduser()), settings)
    chosen = tuple((group, str(settings[group])) for group in GROUPS if settings.get(group) is not None)
    values = deepcopy(_compose(chosen, config_dir) if config_dir else _compose_shipped(chosen))
    for key, value in settings.items():
        if key not in GROUPS:
            values["ffn.name" if key == "ffn" else key] = value
    return finish_config(structure(Config, values))


def _experiment(path: Path) -> Settings:
    """A run's own config.yaml repeats that run: with what its format meant, and with its copy of the variant's code."""
    if path.name != "config.yaml" or not path.with_name("run.json").is_file():
        return flatten(read_yaml(path))
    settings = stored_settings(path.parent)
    if settings["ffn.module"] or read_json(path.with_name("run.json")).get("code"):
        settings["ffn.module"] = str(path.parent.absolute())
    return settings


@cache
def _compose_shipped(chosen: tuple[tuple[str, str], ...]) -> Settings:
    return _compose(chosen, None)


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
