"""The one path to a config: presets, which Hydra composes, then an experiment's file, then what was typed."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mini_transformer.config.schema import GROUPS, Config, Settings, flatten, schema_defaults
from mini_transformer.config.values import (
    TEXT_KEYS,
    as_text,
    file_settings,
    listed_words,
    literal,
    read_yaml,
    require_shallow,
    require_small_yaml,
    stored_settings,
    to_config,
)
from mini_transformer.errors import InputError, first_line, unknown
from mini_transformer.formats import read_json

_PACKAGE = Path(__file__).parents[1]
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"  # wheel or clone


def load_config(overrides: Sequence[str] = (), config_dir: str | None = None) -> Config:
    """The config for overrides as typed on the command line, such as `["ffn=swiglu", "train.steps=1e3"]`.

    It is the caller's to edit. `train` and `GPT` check it again, and work on a copy.
    """
    return build(parse(overrides), config_dir)


def split(override: str) -> tuple[str, str]:
    key, equals, text = override.lstrip("+").partition("=")
    if not equals:
        raise InputError(f"'{override}' is not an override. Write key=value, such as ffn=swiglu.")
    return key, text


def unquoted(text: str) -> str:
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    is_two_words = is_quoted and f"{text[0]} " in text[1:] and f" {text[0]}" in text[1:]  # as in 'a' b 'c'
    return text[1:-1] if is_quoted and not is_two_words else text


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def read_value(key: str, text: str, may_sweep: bool = False) -> Override:
    require_shallow(key, text)
    try:
        override = OverridesParser.create().parse_override(f"value={text}")
    except HydraException:
        raise InputError(f"Cannot read the value in {key}={text}. If it is text, put it in quotes.") from None
    if override.is_sweep_override() and not may_sweep:
        raise InputError(f"{key}={text} is a sweep. Run `train -m` with a list of values, or give one value.")
    return override


def parse(overrides: Sequence[str]) -> Settings:
    settings = {}
    for override in overrides:
        if override.startswith("~"):  # Hydra's way to remove what a preset says
            key = override[1:].partition("=")[0]
            settings[key] = schema_defaults(Config).get(key)
        else:
            key, text = split(override)
            settings[key] = _value(key, text)
    return settings


def _value(key: str, text: str) -> Any:
    if key in TEXT_KEYS and text != "null":
        return as_text(unquoted(text))
    if key == "study.variants" and re.fullmatch(r"""\[([^]["'{]|"[^"]*"|'[^']*')*]""", text.strip()):  # names alone
        return listed_words(text)
    return read_value(key, text).value()


def is_own_group(key: str, config_dir: str | None) -> bool:
    """A folder of presets that only --config-dir has."""
    group = key.partition("@")[0]
    return bool(config_dir) and not presets(group, None) and bool(presets(group, config_dir))


def presets(group: str, config_dir: str | None) -> dict[str, Path]:
    if config_dir and not Path(config_dir).is_dir():
        raise InputError(f"--config-dir {config_dir} is not a folder. Check the path.")
    own = sorted(Path(config_dir, group).glob("*.yaml")) if config_dir else []
    for path in own:
        require_small_yaml(path)
    return {path.stem: path for path in [*own, *sorted((CONFIGS / group).glob("*.yaml"))]}


def kept_from_file(file: Settings, typed: Settings, config_dir: str | None) -> Settings:
    """The one rule of precedence: what is typed wins over a file.

    A typed preset replaces all that the file says about its group. `ffn=NAME` replaces only the keys that it sets.
    """
    replaced_groups = set(typed) & set(GROUPS)
    replaced_keys = {*typed, *spell_out_ffn(typed, config_dir)}
    return {
        key: value
        for key, value in file.items()
        if key not in replaced_keys and key.split(".")[0] not in replaced_groups
    }


def layered(layers: list[Settings], config_dir: str | None) -> Settings:
    """Joins settings so that the last one wins. A preset counts as the keys that it sets."""
    joined = dict(layers[0])
    for layer in layers[1:]:
        replaced = {key for group, name in layer.items() for key in _preset_keys(group, name, config_dir)}
        joined = {key: value for key, value in joined.items() if key not in replaced} | layer
    return joined


def _preset_keys(group: str, name: object, config_dir: str | None) -> set[str]:
    if group == "ffn":
        return set(ffn_preset(str(name), config_dir))
    if group not in GROUPS or name is None or is_file(name):
        return set()
    preset, usual = composed(((group, str(name)),), config_dir), composed((), config_dir)
    if group == "experiment":
        return {key for key, value in preset.items() if usual.get(key) != value}
    return {key for key in preset if key.startswith(f"{group}.")}


def spell_out_ffn(settings: Settings, config_dir: str | None) -> Settings:
    """Replaces `ffn=NAME` by the keys that it sets. As with any preset, a key that stands beside it wins."""
    settings = dict(settings)
    if "ffn" not in settings:
        return settings
    return ffn_preset(str(settings.pop("ffn")), config_dir) | settings


def is_file(experiment: object) -> bool:
    return str(experiment).lower().endswith((".yaml", ".yml"))


def build(settings: Settings, config_dir: str | None = None) -> Config:
    """Composes the presets that the settings choose, applies their other keys, and checks the result."""
    return to_config(merged(settings, config_dir))


def merged(settings: Settings, config_dir: str | None) -> Settings:
    settings, file = dict(settings), {}
    if is_file(settings.get("experiment")):
        file = kept_from_file(read_experiment(settings.pop("experiment")), settings, config_dir)
    values = spell_out_ffn(file, config_dir) | spell_out_ffn(settings, config_dir)
    groups = [*GROUPS, *(key for key in values if is_own_group(key, config_dir))]
    chosen = tuple((group, str(name)) for group in groups if (name := values.pop(group, None)) is not None)
    return composed(chosen, config_dir) | values


def read_experiment(name: str) -> Settings:
    """A run's own config.yaml repeats that run: with what its format meant, and with its copy of the variant's code."""
    path = Path(name).expanduser()
    if path.name != "config.yaml" or not path.with_name("run.json").is_file():
        return file_settings(read_yaml(path))
    settings = stored_settings(path.parent)
    if settings["ffn.module"] or read_json(path.with_name("run.json")).get("code"):
        settings["ffn.module"] = literal(str(path.parent.absolute()))
    return settings


def ffn_preset(name: str, config_dir: str | None) -> Settings:
    """What `ffn=NAME` changes. A variant needs no file."""
    if (path := presets("ffn", config_dir).get(name)) is None:
        return {"ffn.name": name}
    is_shipped, defaults = path.is_relative_to(CONFIGS), schema_defaults(Config)
    values = flatten({"ffn": read_yaml(path)}) if is_shipped else composed((("ffn", name),), config_dir)
    changed = {key: value for key, value in values.items() if key.startswith("ffn.") and value != defaults.get(key)}
    return {"ffn.name": defaults["ffn.name"]} | changed


def composed(chosen: tuple[tuple[str, str], ...], config_dir: str | None) -> Settings:
    """What the chosen presets say, without the schema's defaults."""
    for group, name in chosen:
        if name not in (known := presets(group.partition("@")[0], config_dir)):
            raise unknown(group, name, known)
    return _compose(chosen, config_dir) if config_dir else _compose_shipped(chosen)


@cache
def _compose_shipped(chosen: tuple[tuple[str, str], ...]) -> Settings:
    return _compose(chosen, None)


def _compose(chosen: tuple[tuple[str, str], ...], config_dir: str | None) -> Settings:
    overrides = [f"{'+' * is_own_group(group, config_dir)}{group}={quoted(name)}" for group, name in chosen]
    if config_dir:
        overrides.append(f"hydra.searchpath=[{quoted(f'file://{Path(config_dir).resolve()}')}]")
    state = GlobalHydra.instance()
    running, state.hydra = state.hydra, None  # a command is a Hydra app, and Hydra allows only one at a time
    try:
        with initialize_config_dir(str(CONFIGS), version_base="1.3"):
            return flatten(cast(Settings, OmegaConf.to_container(compose("presets", overrides))))
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise InputError(f"Cannot compose the config: {first_line(error)}.") from None
    finally:
        GlobalHydra.instance().hydra = running
