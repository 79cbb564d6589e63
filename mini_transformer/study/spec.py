"""What a study asks for: its YAML and overrides, as one checked config for each arm. No torch."""

import itertools
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mini_transformer.config.compose import build, layer, parse, presets
from mini_transformer.config.schema import Config, flatten
from mini_transformer.config.typed import Settings, read_yaml, structure
from mini_transformer.errors import InputError, unknown

MAX_ARMS, MAX_SEEDS = 100, 1000


@dataclass(kw_only=True)
class StudyConfig:
    name: str = "study"
    variants: Any = None  # FFN names, or names with overrides
    grid: Any = None  # keys with lists of values; every variant is run with every combination
    baseline: str | None = None  # None: the first arm
    match: str | None = None  # ffn.match for every arm
    lrs: Any = None  # None: half, once and twice each arm's optim.lr
    extend: int = 2  # how many more LRs an arm may try beyond the edge of the grid
    seeds: int = 5
    dir: str | None = None
    workers: int | None = None
    launcher: str = "local"
    slurm: Any = None  # arguments for submitit's update_parameters
    dry_run: bool = False


@dataclass
class Arm:
    name: str
    config: Config
    lrs: list[float]
    resize: bool  # change d_model to have the baseline's non-embedding parameters
    sets_ffn: bool


@dataclass
class Spec:
    config: StudyConfig
    shared: Config
    arms: list[Arm] = field(default_factory=list)

    @property
    def baseline(self) -> Arm:
        return next(arm for arm in self.arms if self.config.baseline in (None, arm.name))


def load_spec(typed: Settings, config_dir: str | None = None) -> Spec:
    typed = dict(typed)
    own, shared = _read(str(typed.pop("study")), config_dir) if "study" in typed else ({}, {})
    other_arms = "study.baseline" not in typed and any(
        key.startswith(("study.variants", "study.grid")) for key in typed
    )
    for key in [key for key in typed if key.startswith("study.")]:
        name, _, inner = key.removeprefix("study.").partition(".")
        value = typed.pop(key)
        own[name] = (own.get(name) or {}) | {inner: value} if inner and name in ("slurm", "grid") else value
    variants, grid = own.pop("variants", None), own.pop("grid", None)  # arms' names stay text, even with a ${ in them
    study = structure(StudyConfig, own, "study.")
    study.variants, study.grid = variants, grid
    _check(study)
    if "run_dir" in typed or typed.get("overwrite"):
        raise InputError("A study names its runs' folders itself. Set study.dir, to a new folder to start afresh.")
    if "optim.lr" in typed and study.lrs is not None:
        raise InputError("optim.lr would have no effect, since this study tunes it. Set study.lrs=[...] instead.")
    shared = layer(shared, typed) | ({"ffn.match": study.match} if study.match else {})

    spec = Spec(study, build(shared, config_dir))
    for name, settings in _arms(study):
        resize = bool(settings.pop("resize", False))
        try:
            config = build({key: value for key, value in shared.items() if key not in settings} | settings, config_dir)
        except InputError as error:
            raise InputError(f"In the arm '{name}': {error}") from None
        if {"seed", "run_dir", "overwrite"} & set(settings):
            raise InputError(f"The arm '{name}' sets seed, run_dir or overwrite, which the study decides. Remove it.")
        lr = config.optim.lr
        lrs = [lr / 2, lr, lr * 2] if study.lrs is None else [lr] if "optim.lr" in settings else study.lrs
        spec.arms.append(
            Arm(name, config, sorted({float(lr) for lr in lrs}), resize, bool({"ffn", "ffn.name"} & set(settings)))
        )
    names = [arm.name for arm in spec.arms]
    if doubled := [name for name in names if names.count(name) > 1]:
        raise InputError(f"Two arms are named '{doubled[0]}'. Give each its own name.")
    if other_arms and study.baseline not in names:
        study.baseline = None  # the file's went with the file's arms
    if study.baseline is not None and study.baseline not in names:
        raise unknown("study.baseline", study.baseline, names)
    return spec


def _read(name: str, config_dir: str | None) -> tuple[Settings, Settings]:
    """The study's own keys, and its overrides for every run."""
    known = presets("study", config_dir)
    if name not in known and not name.lower().endswith((".yaml", ".yml")):
        raise InputError(f"{unknown('study', name, known)} For your own, give the path of a .yaml file.")
    path = known.get(name) or Path(name).expanduser()
    tree = read_yaml(path)
    nested = isinstance(tree.get("study"), dict)  # laid out as a whole config, with the study as one section
    own = tree.pop("study") if nested else tree
    shared = _settings(tree if nested else {}) | _settings(own.pop("overrides", None))
    return {"name": path.stem} | own, shared


def _settings(overrides: Any) -> Settings:
    if isinstance(overrides, dict):
        return flatten(overrides)
    if isinstance(overrides, str):
        return parse(overrides.split()) if "=" in overrides else {"ffn": overrides}
    return parse([str(item) for item in overrides]) if isinstance(overrides, list) else {}


def _arms(study: StudyConfig) -> list[tuple[str, Settings]]:
    given = study.variants
    named: list[tuple[str, Settings]] = []
    for item in [{name: value} for name, value in given.items()] if isinstance(given, dict) else given or []:
        if not isinstance(item, dict):
            named.append((str(item), {"ffn": str(item)}))
        elif "name" in item:
            rest = {key: value for key, value in item.items() if key not in ("name", "overrides")}
            named.append((str(item["name"]), _settings(rest) | _settings(item.get("overrides"))))
        else:
            named += [(str(name), _settings(value) if value else {"ffn": str(name)}) for name, value in item.items()]
    grid = flatten(study.grid or {})
    if max(len(named), 1) * math.prod(map(len, grid.values())) > MAX_ARMS:
        raise InputError(f"This study has more than the limit of {MAX_ARMS} arms. Split it.")
    arms = []
    for (name, settings), values in itertools.product(named or [("", {})], itertools.product(*grid.values())):
        point = dict(zip(grid, values))
        labels = [str(v) if key == "ffn" else f"{key.split('.')[-1]}={v}" for key, v in point.items()]
        arms.append((" ".join([name, *labels]).strip(), settings | point))
    return arms


def _check(study: StudyConfig) -> None:
    if isinstance(study.variants, str):
        study.variants = [study.variants]
    if not isinstance(study.variants, list | dict | None) or not (study.variants or study.grid):
        raise InputError("A study needs arms. Choose one with study=quick, or list them: study.variants=[relu,swiglu].")
    grid = flatten(study.grid) if isinstance(study.grid, dict) else {"": study.grid}
    if study.grid is not None and not (
        isinstance(study.grid, dict) and all(isinstance(v, list) and v for v in grid.values())
    ):
        raise InputError("study.grid must give keys with lists of values, such as ffn.ratio: [2, 4].")
    if study.lrs is not None:
        study.lrs = study.lrs if isinstance(study.lrs, list) else [study.lrs]
        if not study.lrs or not all(isinstance(lr, int | float) and 0 < lr < math.inf for lr in study.lrs):
            raise InputError(f"study.lrs={study.lrs} must be a list of numbers above 0, such as [0.005,0.01,0.02].")
    if not 1 <= study.seeds <= MAX_SEEDS:
        raise InputError(f"study.seeds={study.seeds} must be a count from 1 to {MAX_SEEDS:,}.")
    if study.extend < 0 or (study.workers is not None and study.workers < 1):
        raise InputError("study.extend must be 0 or more, and study.workers 1 or more.")
    if study.launcher not in ("local", "slurm", "submitit_local"):
        raise unknown("study.launcher", study.launcher, ("local", "slurm", "submitit_local"))
    if not isinstance(study.slurm, dict | None):
        raise InputError("study.slurm must hold keys, such as study.slurm.partition=gpu.")
