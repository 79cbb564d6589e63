"""Turns overrides as people type them into ones that Hydra can compose and sweep."""

import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import ChoiceSweep, Override, RangeSweep

from mini_transformer.config.checks import GROUPS, require_key
from mini_transformer.config.compose import (
    ffn_preset,
    is_file,
    is_own_group,
    kept_from_file,
    presets,
    quoted,
    read_experiment,
    read_value,
    spell_out_ffn,
    split,
    unquoted,
)
from mini_transformer.config.schema import MISSING, Config, Settings, flatten, unflatten
from mini_transformer.config.typed import TEXT_KEYS, as_text, read_yaml
from mini_transformer.errors import InputError, unknown

MAX_JOBS = 10_000
FOR_HYDRA = re.compile(r"[~+]*hydra[./]")


@dataclass
class Sweep:
    """A single job is a sweep of one."""

    overrides: list[str] = field(default_factory=list)  # in Hydra's grammar
    swept: list[str] = field(default_factory=list)  # the keys that have several values
    required: set[str] = field(default_factory=set)  # the keys that an experiment gives as ???


def to_hydra_overrides(overrides: Sequence[str], config_dir: str | None, multirun: bool) -> Sweep:
    sweep, jobs = Sweep(), 1
    is_search = any(item.lstrip("+").startswith("hydra/sweeper=") and "basic" not in item for item in overrides)
    typed = [item for item in overrides if not FOR_HYDRA.match(item) and not item.startswith("~")]
    sweep.overrides = [item for item in overrides if item not in typed]
    texts = dict(map(split, typed))
    for key, text in texts.items():
        if key in GROUPS and text == "null":
            continue
        if key in (*GROUPS, "ffn") or is_own_group(key, config_dir):
            names = [_preset(key, name, texts, config_dir, sweep) for name in _names(key, text, config_dir, multirun)]
            prefix, text, count = "+" * is_own_group(key, config_dir), ",".join(names), len(names)
        else:
            require_key(key, Config)
            prefix = "++" if key.startswith("ffn.options") else ""  # the schema does not list a variant's options
            text, count = _value(key, text, multirun)
        sweep.overrides.append(f"{prefix}{key}={text}")
        if count > 1:
            sweep.swept.append(key)
        jobs *= count
    if jobs > MAX_JOBS and not is_search:  # a searching sweeper only samples from a range
        raise InputError(f"This sweep is past the limit of {MAX_JOBS:,} jobs. Give it fewer values.")
    return sweep


def _value(key: str, text: str, multirun: bool) -> tuple[str, int]:
    """With the number of values that it stands for."""
    if key in TEXT_KEYS and text != "null":
        texts = _texts(key, text, multirun)
        return ",".join(quoted(as_text(item)) for item in texts), len(texts)
    return text, _count(read_value(key, text, multirun))


def _count(override: Override) -> int:
    values = override.value()
    if isinstance(values, ChoiceSweep):
        return len(values.list)
    if isinstance(values, RangeSweep) and values.step:
        return len(list(itertools.islice(values.range(), MAX_JOBS + 1)))
    return MAX_JOBS + 1 if override.is_sweep_override() else 1


def _texts(key: str, text: str, multirun: bool) -> list[str]:
    """Hydra's grammar would trip over the spaces, accents, commas and brackets in a path or a name."""
    is_one = text.startswith("[") or unquoted(text) != text or os.path.exists(os.path.expanduser(text))
    return [unquoted(text)] if is_one or not multirun or key == "run_dir" else text.split(",")


def _names(group: str, text: str, config_dir: str | None, multirun: bool) -> list[str]:
    if group == "experiment" and not text.startswith(("glob(", "choice(")):
        return _texts(group, text, multirun)
    value = read_value(group, text, multirun)
    if not value.is_sweep_override():
        return [unquoted(text)]
    if value.is_range_sweep():
        raise InputError(f"{group} takes the names of presets, and not a range.")
    if text.startswith("glob("):
        return cast(Any, value.value()).filter(sorted(presets(group, config_dir))) or [text]
    return [unquoted(name) for name in value.sweep_string_iterator()]


def _preset(group: str, name: str, typed: Settings, config_dir: str | None, sweep: Sweep) -> str:
    """Hydra knows only presets, so an experiment's file, or a variant that has none, is stored as one."""
    known, store = presets(group.partition("@")[0], config_dir), ConfigStore.instance()
    if group == "ffn":
        store.store(name, unflatten(ffn_preset(name, config_dir)), "typed_ffn", "_global_")
        if name not in known:
            store.store(name, {}, group)
    elif group == "experiment" and is_file(name):
        file = kept_from_file(read_experiment(name), dict.fromkeys(typed.keys() - {"ffn", "experiment"}), config_dir)
        sweep.required |= {key for key, value in file.items() if value == MISSING}
        name = re.sub(r"\W", "_", name)
        store.store(name, _as_preset(spell_out_ffn(file, config_dir), typed, config_dir, sweep), group, "_global_")
    elif name not in known:
        raise unknown(group, name, known)
    elif group == "experiment":
        sweep.required |= {key for key, value in flatten(read_yaml(known[name])).items() if value == MISSING}
    return quoted(name)


def _as_preset(file: Settings, typed: Settings, config_dir: str | None, sweep: Sweep) -> dict[str, Any]:
    """The presets that a file chooses become its defaults list."""
    included, overridden = list[object](), list[object]()
    for group in [key for key in file if key in GROUPS or is_own_group(key, config_dir)]:
        if (name := file.pop(group)) is not None:
            _preset(group, str(name), typed, config_dir, sweep)
            if group in GROUPS and group != "experiment":
                overridden.append({f"override /{group}": str(name)})
            else:
                included.append(f"/{group}/{name}")
    for key in file:
        require_key(key, Config)
    return {"defaults": [*included, "_self_", *overridden], **unflatten(file)}
