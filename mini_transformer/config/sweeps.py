"""Overrides as people type them, turned into ones that Hydra takes."""

import itertools
import json
import os
import re
from collections.abc import Sequence
from typing import Any, cast

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import ChoiceSweep, Override, RangeSweep

from mini_transformer.config.compose import (
    composed,
    ffn_preset,
    is_file,
    kept_from_file,
    presets,
    quoted,
    read_experiment,
    read_value,
    spell_out_ffn,
    split,
    unquoted,
)
from mini_transformer.config.schema import Config
from mini_transformer.config.typed import GROUPS, TEXT_KEYS, as_text, require_key, unflatten
from mini_transformer.errors import InputError, unknown

MAX_JOBS = 10_000


def _as_override(value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_as_override, value))}]"
    return quoted(value) if isinstance(value, str) else json.dumps(value)


class Spelling:
    def __init__(self, overrides: Sequence[str], config_dir: str | None, multirun: bool) -> None:
        self.config_dir, self.multirun = config_dir, multirun
        self.for_hydra = [item for item in overrides if re.match(r"~|\+*hydra[./]", item) or self._is_own_group(item)]
        self.typed = dict(split(item) for item in overrides if item not in self.for_hydra)
        self.swept: list[str] = []
        self.is_search = any(
            item.lstrip("+").startswith("hydra/sweeper=") and "basic" not in item for item in overrides
        )
        self.jobs = 1
        for key, text in self.typed.items():
            if key in (*GROUPS, "ffn"):
                self._choose(key, text)
            else:
                require_key(key, Config)
                prefix = "++" if key.startswith("ffn.options") else ""  # the schema does not list a variant's options
                self.for_hydra.append(f"{prefix}{key}={self._value(key, text)}")

    def _is_own_group(self, override: str) -> bool:
        group = override.lstrip("+").partition("=")[0].partition("@")[0]
        return group not in (*GROUPS, "ffn") and bool(presets(group, self.config_dir)) and not presets(group, None)

    def _texts(self, key: str, text: str) -> list[str]:
        """Hydra's grammar would trip over the spaces, accents, commas and brackets in a path or a name."""
        whole = (
            not self.multirun
            or key == "run_dir"
            or text.startswith("[")
            or unquoted(text) != text
            or os.path.exists(os.path.expanduser(text))
        )
        if not whole and "," in text:
            self.swept.append(key)
        return [unquoted(text)] if whole else text.split(",")

    def _value(self, key: str, text: str) -> str:
        if key in TEXT_KEYS and text != "null":
            return ",".join(quoted(as_text(item)) for item in self._texts(key, text))
        if (value := read_value(key, text, self.multirun)).is_sweep_override():
            self.swept.append(key)
            if not self.is_search:  # a searching sweeper only samples from a range
                self._count_jobs(value)
        return text

    def _count_jobs(self, sweep: Override) -> None:
        values = sweep.value()
        if isinstance(values, RangeSweep):
            self.jobs *= len(list(itertools.islice(values.range(), MAX_JOBS + 1))) if values.step else MAX_JOBS + 1
        elif isinstance(values, ChoiceSweep):
            self.jobs *= len(values.list)
        if self.jobs > MAX_JOBS:
            raise InputError(f"This sweep is past the limit of {MAX_JOBS:,} jobs. Give it fewer values.")

    def _names(self, group: str, text: str) -> list[str]:
        if group == "experiment" and not text.startswith(("glob(", "choice(")):
            return self._texts(group, text)
        value = read_value(group, text, self.multirun)
        if not value.is_sweep_override():
            return [str(value.value())]
        self.swept.append(group)
        if value.is_range_sweep():
            raise InputError(f"{group} takes the names of presets, and not a range.")
        if text.startswith("glob("):
            return cast(Any, value.value()).filter(sorted(presets(group, self.config_dir)))
        return [unquoted(name) for name in value.sweep_string_iterator()]

    def _choose(self, group: str, text: str) -> None:
        if text == "null" and group != "ffn":
            return
        known, names = presets(group, self.config_dir), self._names(group, text)
        if not names:
            raise unknown(group, text, known)
        for i, name in enumerate(names):
            if group == "experiment" and is_file(name):
                names[i] = self._store_file(name)
            elif group == "ffn" and name not in known:
                ConfigStore.instance().store(name, {"name": name}, group="ffn")  # a variant needs no file
            elif name not in known:
                raise unknown(group, name, known)
        if group == "ffn" and len(names) > 1 and self._experiment_names_ffn():
            group = "ffn.name"
            if any(ffn_preset(name, self.config_dir) != {"ffn.name": name} for name in names):
                raise InputError(
                    "This experiment sets ffn.name, so presets of ffn cannot be swept. Let it `override /ffn`."
                )
        self.for_hydra.append(f"{group}={','.join(map(quoted, names))}")
        if group == "ffn" and len(names) == 1:  # an experiment is composed after the group, and would win over it
            chosen = ffn_preset(names[0], self.config_dir)
            self.for_hydra += [
                f"++{key}={_as_override(value)}" for key, value in chosen.items() if key not in self.typed
            ]

    def _experiment_names_ffn(self) -> bool:
        chosen = self._names("experiment", self.typed.get("experiment", "null"))
        for name in set(chosen) & set(presets("experiment", self.config_dir)):
            if composed((("experiment", name), ("ffn", "relu")), self.config_dir)["ffn.name"] != "relu":
                return True
        return False

    def _store_file(self, path: str) -> str:
        """A file of settings, as a preset of the group `experiment`."""
        settings = spell_out_ffn(kept_from_file(read_experiment(path), self.typed, self.config_dir), self.config_dir)
        if experiment := settings.pop("experiment", None):
            settings = {"defaults": [f"/experiment/{experiment}@_global_"]} | settings
        defaults = [*settings.pop("defaults", []), "_self_"]
        defaults += [{f"override /{group}": choice} for group in GROUPS if (choice := settings.pop(group, None))]
        name = re.sub(r"\W", "_", path)
        ConfigStore.instance().store(name, {"defaults": defaults, **unflatten(settings)}, "experiment", "_global_")
        return name

    def require_values(self) -> None:
        """Merged over the schema, a preset's ??? would give way to the default."""
        chosen = [
            (group, name) for group in GROUPS if group in self.typed for name in self._names(group, self.typed[group])
        ]
        for group, name in chosen:
            if is_file(name):
                values = read_experiment(name)
            elif name in presets(group, self.config_dir):
                values = composed(((group, name),), self.config_dir)
            else:
                continue
            for key, value in values.items():
                if value == "???" and key not in self.typed:
                    raise InputError(f"This config needs a value for {key}. Add {key}=...")
