"""A study's arms: each variant, at each point of the grid, in each cell."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mini_transformer.config.compose import build, layered, parse
from mini_transformer.config.schema import (
    BUILT_IN_OPTIMIZERS,
    GROUPS,
    OPTIONS,
    Config,
    ModelConfig,
    Settings,
    flatten,
    schema_defaults,
)
from mini_transformer.config.values import file_settings
from mini_transformer.errors import InputError, unknown
from mini_transformer.stats.compare import MAX_ARMS

FOR_ANY_OPTIMIZER = (0.001, 0.01, 0.1, 1, 10)  # times the middle LR, since its best may lie far from ours


@dataclass(frozen=True)
class Point:
    """A combination from `study.grid`, `study.across` or `study.tune`, a check or a rung."""

    settings: Settings
    tags: dict[str, str]  # what its keys add to an arm's name

    @property
    def name(self) -> str:
        return " ".join(self.tags.values())

    def without(self, keys: Collection[str]) -> "Point":
        return Point(self.settings, {key: tag for key, tag in self.tags.items() if key not in keys})


@dataclass(frozen=True, eq=False)
class ArmConfig:
    """An arm's settings. With `study.tune`, an arm has one of these for each combination that it tries."""

    title: str  # as the study's author wrote it
    own: Settings  # what the author set under that title
    config: Config
    point: Point = Point({}, {})
    cell_point: Point = Point({}, {})
    tuned_point: Point = Point({}, {})
    resize: bool = False  # change d_model to have the baseline's non-embedding parameters
    lrs: list[float] = field(default_factory=list)  # where its search starts; with one value there is no search
    gains: list[float] = field(default_factory=list)  # those that it then tries beside 1

    @property
    def label(self) -> str:
        return f"{self.title} {self.point.name}".strip()

    @property
    def cell(self) -> str:
        return self.cell_point.name

    @property
    def name(self) -> str:
        return f"{self.label} {self.cell}".strip()

    @property
    def tuned(self) -> str:
        return self.tuned_point.name

    def starting_lrs(self, lr: float, given: list[float] | None) -> list[float]:
        """`lr` is its optim.lr, and `given` is study.lrs."""
        is_in_its_name = "optim.lr" in self.point.settings | self.cell_point.settings
        if is_in_its_name or (given is not None and "optim.lr" in self.own):
            return [lr]
        lrs = [lr / 2, lr, lr * 2] if given is None else sorted(set(map(float, given)))
        if len(lrs) > 1 and self.config.optim.name not in BUILT_IN_OPTIMIZERS and "optim.lr" not in self.own:
            return [float(f"{lrs[len(lrs) // 2] * factor:g}") for factor in FOR_ANY_OPTIMIZER]
        return lrs

    def starting_gains(self, given: list[float], study_lrs: list[float] | None) -> list[float]:
        """`given` is study.tune.ffn.gain. An arm has no search if it sets its gain, or an LR beside study.lrs."""
        has_own_gain = self.sets("ffn.gain") or "ffn.gain" in self.cell_point.settings
        has_own_lr = len(self.lrs) == 1 and len(study_lrs or []) > 1
        if has_own_gain or has_own_lr or self.config.init_from:  # trained weights are made for one gain
            return []
        return sorted(set(map(float, given)) - {1.0})

    def sets(self, key: str) -> bool:
        """Whether the arm sets the key itself, and does not just get it from its cell or from the study."""
        return key in self.own | self.point.settings | self.tuned_point.settings


def as_settings(overrides: object) -> Settings:
    if isinstance(overrides, dict):
        return file_settings(overrides)
    if isinstance(overrides, list):
        return parse([str(item) for item in overrides])
    if isinstance(overrides, str):
        return parse(overrides.split()) if "=" in overrides else {"ffn": overrides}
    return {}


def read_variants(given: Any, study_keys: Iterable[str]) -> list[tuple[str, Settings]]:
    named: list[tuple[str, Settings]] = []
    if isinstance(given, dict):
        given = [{name: value} for name, value in given.items()]
    for item in given or []:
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
    if name.startswith(OPTIONS) or isinstance(value, int | float):
        return True
    if name == "baseline":  # a fair name for an arm, unless it points at another
        return value in titles
    if isinstance(value, dict):
        return name in ("overrides", "grid", "across", "checks", "tune", "slurm") or any(
            f"{name}.{key}" in keys for key in value
        )
    return name in {*keys, *study_keys, "overrides"}


def points(axes: Any) -> list[Point]:
    axes = flatten(axes or {})
    if math.prod(map(len, axes.values())) > MAX_ARMS:
        raise InputError(f"This study has more than the limit of {MAX_ARMS} arms. Split it.")
    found = []
    for values in itertools.product(*axes.values()):
        settings = dict(zip(axes, values))
        found.append(Point(settings, {key: tag(key, value, axes[key]) for key, value in settings.items()}))
    return found


def tag(key: str, value: Any, values: list[Any]) -> str:
    if value is None:
        return "default text" if key == "data.path" else f"no {key.split('.')[-1]}"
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
    tuned: list[Point],
    shared: Settings,
    config_dir: str | None,
) -> list[ArmConfig]:
    if max(len(variants), 1) * len(grid) * len(cells) > MAX_ARMS:
        raise InputError(f"This study has more than the limit of {MAX_ARMS} arms. Split it.")
    if max(len(variants), 1) * len(grid) * len(cells) * len(tuned) > 10 * MAX_ARMS:
        raise InputError(f"study.tune gives more than the limit of {10 * MAX_ARMS:,} combinations in all. Try fewer.")
    given = [*(own for _, own in variants), *(point.settings for point in (*grid, *cells, *tuned))]
    if refused := {"seed", "run_dir", "overwrite", "reuse"} & set().union(*given):
        raise InputError(f"An arm sets {min(refused)}, which the study decides. Remove it.")
    arms = []
    for cell, (title, own), point, option in itertools.product(cells, variants or [("", {})], grid, tuned):
        name = " ".join(filter(None, [title, point.name, cell.name]))
        try:
            its_own = _own_settings(own, point.settings, option.settings)
            settings = layered([shared, cell.settings, its_own], config_dir)
            resize = _as_flag(settings.pop("resize", False))
            config = build(settings, config_dir)
        except InputError as error:
            raise InputError(f"In the arm '{name}': {error}") from None
        arms.append(ArmConfig(title, own, config, point, cell, option, resize))
    return arms


def _own_settings(*parts: Settings) -> Settings:
    """Joins an arm's own settings with its values from study.grid and study.tune, all of which its name shows."""
    keys = Counter(key for part in parts for key in {key.removesuffix(".name") for key in part})
    if twice := [key for key, count in keys.items() if count > 1]:
        raise InputError(f"It gets {twice[0]} twice, among its own settings, study.grid and study.tune.")
    return {key: value for part in parts for key, value in part.items()}


def _as_flag(value: object) -> bool:
    text = str(value).lower()
    if text not in ("true", "yes", "on", "1", "false", "no", "off", "0", "none"):
        raise InputError(f"resize={value} must be true or false.")
    return text in ("true", "yes", "on", "1")


MAIN = Point({}, {"": "main"})
HALF_LR = Point({}, {"": "half_lr"})  # the check that changes no setting, and halves the LR that each arm was tuned to


def built_in_checks(main: Config) -> dict[str, Settings]:
    model = main.model
    return {
        "adamw": {"optim.name": "adamw"},
        "longer": {"train.steps": 4 * main.train.steps},
        "wider": {"model.d_model": 2 * model.d_model, "model.n_heads": 2 * model.n_heads},
        "deeper": {"model.n_layers": 2 * model.n_layers},
        "random_start": {"arch.init": "fan_in" if main.arch.init == "local" else main.arch.init},
        HALF_LR.name: {},
    }


def _by_name(checks: Any) -> dict[str, Any]:
    """A built-in check has no settings."""
    found: dict[str, Any] = {}
    for item in checks if isinstance(checks, list) else [checks or {}]:
        found |= {str(name): given for name, given in item.items()} if isinstance(item, dict) else {str(item): None}
    return found


def with_setting(checks: Any, typed: str, value: object) -> dict[str, Any]:
    """Returns the checks as `study.checks.NAME.KEY=VALUE` on the command line leaves them."""
    found, (name, _, key) = _by_name(checks), typed.partition(".")
    return found | {name: as_settings(found.get(name)) | {key: value} if key else value}


def read_checks(checks: Any, main: Config) -> list[Point]:
    built_in, found = built_in_checks(main), []
    for name, given in _by_name(checks).items():
        if name == MAIN.name:
            raise InputError(f"A check cannot be named {name}, which is the cell that it checks.")
        if not given and name not in built_in:
            raise InputError(f"{unknown('study.checks', name, built_in)} Give a check of your own its settings.")
        found.append(Point(as_settings(given) if given else built_in[name], {"": name}))
    return found
