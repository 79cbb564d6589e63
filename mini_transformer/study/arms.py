"""A study's arms: each variant, at each point of the grid, in each cell."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mini_transformer.config.compose import build, parse
from mini_transformer.config.schema import Config, ModelConfig, Settings, flatten
from mini_transformer.config.typed import GROUPS, file_settings, schema_defaults
from mini_transformer.errors import InputError

MAX_ARMS = 100


@dataclass
class Point:
    """A combination from `study.grid` or `study.across`, or a rung."""

    settings: Settings
    tags: dict[str, str]  # what its keys add to an arm's name


@dataclass
class Arm:
    title: str  # as the study's author wrote it
    own: Settings  # what the author set under that title
    point: Point
    cell: str
    config: Config
    resize: bool  # change d_model to have the baseline's non-embedding parameters
    fixed_lr: bool  # its name states its LR
    variants: Any = None  # from labels.choose_ffns

    @property
    def label(self) -> str:
        return " ".join([self.title, *self.point.tags.values()]).strip()

    @property
    def name(self) -> str:
        return f"{self.label} {self.cell}".strip()


def as_settings(overrides: Any) -> Settings:
    if isinstance(overrides, dict):
        return file_settings(overrides)
    if isinstance(overrides, str):
        return parse(overrides.split()) if "=" in overrides else {"ffn": overrides}
    return parse([str(item) for item in overrides]) if isinstance(overrides, list) else {}


def read_variants(given: Any, study_keys: Iterable[str]) -> list[tuple[str, Settings]]:
    named: list[tuple[str, Settings]] = []
    for item in [{name: value} for name, value in given.items()] if isinstance(given, dict) else given or []:
        if not isinstance(item, dict):
            named.append((str(item), {"ffn": str(item)}))
        elif "name" in item:
            rest = {key: value for key, value in item.items() if key not in ("name", "overrides")}
            named.append((str(item["name"]), as_settings(rest) | as_settings(item.get("overrides"))))
        else:
            for name, value in item.items():
                if _is_a_key(str(name), value, study_keys, [title for title, _ in named]):
                    raise InputError(
                        f"'{name}: {value}' stands among study.variants, but it is a setting and not an arm. "
                        "Check its indentation, or give the arm another name."
                    )
                named.append((str(name), as_settings(value) if value else {"ffn": str(name)}))
    return named


def _is_a_key(name: str, value: Any, study_keys: Iterable[str], titles: list[str]) -> bool:
    keys = {*schema_defaults(Config), *GROUPS, "ffn", "resize"}
    if name.startswith("ffn.options") or isinstance(value, int | float):
        return True
    if name == "baseline":  # a fair name for an arm, unless it points at another
        return value in titles
    if isinstance(value, dict):
        return name in ("overrides", "grid", "across", "slurm") or any(f"{name}.{key}" in keys for key in value)
    return name in {*keys, *study_keys, "overrides"}


def points(axes: Any) -> list[Point]:
    axes = flatten(axes or {})
    if math.prod(map(len, axes.values())) > MAX_ARMS:
        raise InputError(f"This study has more than the limit of {MAX_ARMS} arms. Split it.")
    found = []
    for values in itertools.product(*axes.values()):
        settings = dict(zip(axes, values))
        found.append(Point(settings, {key: _tag(key, value, axes[key]) for key, value in settings.items()}))
    return found


def _tag(key: str, value: Any, values: list[Any]) -> str:
    if key.endswith("path") and len({Path(str(other)).name for other in values}) == len(values):
        value = Path(str(value)).name
    return str(value) if key == "ffn" else f"{key.split('.')[-1]}={value}"


def rung(model: ModelConfig, width: int) -> Point:
    """The model scaled to `width`: as near as can be to its head width, and to its ratio of width to depth."""
    counts = [heads for heads in range(1, width // 2 + 1) if width % (2 * heads) == 0]
    heads = min(counts, key=lambda heads: abs(math.log(width / heads * model.n_heads / model.d_model)))
    layers = max(math.floor(width * model.n_layers / model.d_model + 0.5), 1)
    return Point({"model.d_model": width, "model.n_heads": heads, "model.n_layers": layers}, {"": f"d_model={width}"})


def make_arms(
    variants: list[tuple[str, Settings]],
    grid: list[Point],
    cells: list[Point],
    shared: Settings,
    config_dir: str | None,
) -> list[Arm]:
    if max(len(variants), 1) * len(grid) * len(cells) > MAX_ARMS:
        raise InputError(f"This study has more than the limit of {MAX_ARMS} arms. Split it.")
    arms = []
    for cell, (title, own), point in itertools.product(cells, variants or [("", {})], grid):
        cell_name = " ".join(cell.tags.values())
        name = " ".join(filter(None, [title, *point.tags.values(), cell_name]))
        keys = Counter(
            "ffn" if key == "ffn.name" else key for part in (own, point.settings, cell.settings) for key in part
        )
        if twice := [key for key, count in keys.items() if count > 1]:
            raise InputError(f"The arm '{name}' gets {twice[0]} twice, among its own settings, the grid and the cell.")
        settings = cell.settings | own | point.settings
        if {"seed", "run_dir", "overwrite"} & set(settings):
            raise InputError(f"The arm '{name}' sets seed, run_dir or overwrite, which the study decides. Remove it.")
        resize = bool(settings.pop("resize", False))
        try:
            config = build({key: value for key, value in shared.items() if key not in settings} | settings, config_dir)
        except InputError as error:
            raise InputError(f"In the arm '{name}': {error}") from None
        fixed_lr = "optim.lr" in point.settings | cell.settings
        arms.append(Arm(title, own, deepcopy(point), cell_name, config, resize, fixed_lr))
    return arms
