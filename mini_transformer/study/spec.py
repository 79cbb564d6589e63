"""What a study asks for: its YAML and overrides, as one checked config for each arm."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mini_transformer.config.compose import build, layer, presets
from mini_transformer.config.schema import Config, Settings, flatten
from mini_transformer.config.typed import TEXT_KEYS, literal, read_yaml, schema_defaults, structure
from mini_transformer.console import warn
from mini_transformer.errors import InputError, unknown
from mini_transformer.study.arms import Arm, as_settings, make_arms, points, read_variants, rung

MAX_SEEDS, MAX_RUNGS = 1000, 20


@dataclass(kw_only=True)
class StudyConfig:
    name: str = "study"
    variants: Any = None  # FFN names, or names with overrides
    grid: Any = None  # keys with lists of values; every variant is run with every combination
    across: Any = None  # the same, but each combination is a cell with its own baseline
    ladder: list[int] | None = None  # widths, each a cell
    tokens_per_param: float = 20.0  # on a ladder
    tune_rungs: int | None = None  # with muP: how many of the lowest rungs are tuned; None: all
    baseline: str | None = None  # None: the first arm
    match: str | None = None  # ffn.match for every arm
    equal_flops: bool = False  # each arm gets the steps that make its training FLOPs the baseline's
    lrs: Any = None  # None: half, once and twice each arm's optim.lr
    extend: int = 2  # how many more LRs an arm may try beyond the edge of the grid
    seeds: int = 5
    max_seeds: int | None = None  # undecided arms get more seeds, up to this
    margin: float | None = None  # in nats: the gap within which two arms are equivalent
    dir: str | None = None
    workers: int | None = None
    launcher: str = "local"
    slurm: Any = None  # arguments for submitit's update_parameters
    dry_run: bool = False


@dataclass
class Spec:
    config: StudyConfig
    shared: Config
    arms: list[Arm]

    def baseline_of(self, arm: Arm) -> Arm:
        return next(other for other in self.arms if (other.label, other.cell) == (self.config.baseline, arm.cell))

    @property
    def baseline(self) -> Arm:
        return self.baseline_of(self.arms[0])


def load_spec(typed: Settings, config_dir: str | None = None) -> Spec:
    typed = dict(typed)
    own, shared = _read(str(typed.pop("study")), config_dir) if "study" in typed else ({}, {})
    other_arms = "study.baseline" not in typed and any(
        key.startswith(("study.variants", "study.grid")) for key in typed
    )
    study = _study_config(
        own, {key.removeprefix("study."): typed.pop(key) for key in list(typed) if key.startswith("study.")}
    )
    if "run_dir" in typed or typed.get("overwrite"):
        raise InputError("A study names its runs' folders itself. Set study.dir, to a new folder to start afresh.")
    if "optim.lr" in typed and study.lrs is not None:
        raise InputError("optim.lr would have no effect, since this study tunes it. Set study.lrs=[...] instead.")
    shared = layer(shared, typed) | ({"ffn.match": study.match} if study.match else {})
    shared_config = build(shared, config_dir)
    if study.tune_rungs and not shared_config.arch.base_width:
        raise InputError("Without muP the best LR moves with the width, so study.tune_rungs needs arch.base_width.")
    if study.ladder and "train.steps" in shared:
        warn("On a ladder train.steps has no effect: each rung's steps follow from study.tokens_per_param.")

    cells = [rung(shared_config.model, width) for width in study.ladder] if study.ladder else points(study.across)
    arms = make_arms(
        read_variants(study.variants, schema_defaults(StudyConfig)), points(study.grid), cells, shared, config_dir
    )
    from mini_transformer.study.labels import choose_ffns  # only now, so that a typo need not wait for torch

    arms = choose_ffns(arms, shared)
    labels = {name: arm.label for arm in arms for name in (arm.label, arm.name)}
    if study.baseline is not None and study.baseline not in labels and not other_arms:
        raise unknown("study.baseline", study.baseline, dict.fromkeys(labels.values()))
    study.baseline = labels.get(study.baseline or "", arms[0].label)  # a file's baseline goes with the file's arms
    return Spec(study, shared_config, arms)


def _read(name: str, config_dir: str | None) -> tuple[Settings, Settings]:
    """The study's own keys, and its overrides for every run."""
    known = presets("study", config_dir)
    if name not in known and not name.lower().endswith((".yaml", ".yml")):
        raise InputError(f"{unknown('study', name, known)} For your own, give the path of a .yaml file.")
    path = known.get(name) or Path(name).expanduser()
    tree = read_yaml(path)
    nested = isinstance(tree.get("study"), dict)  # laid out as a whole config, with the study as one section
    own = tree.pop("study") if nested else tree
    shared = as_settings(tree if nested else {}) | as_settings(own.pop("overrides", None))
    own = {"name": path.stem} | own
    return {key: literal(value) if f"study.{key}" in TEXT_KEYS else value for key, value in own.items()}, shared


def _study_config(own: Settings, typed: Settings) -> StudyConfig:
    if "seeds" in typed:
        own.pop("max_seeds", None)  # a typed count is the count
    for key, value in typed.items():
        name, _, inner = key.partition(".")
        if inner and name in ("slurm", "grid", "across"):
            value = (
                flatten(own.get(name) or {}) | {inner: value}
                if name != "slurm"
                else (own.get(name) or {}) | {inner: value}
            )
        own[name] = value
        if name == "grid" and isinstance(value, dict) and isinstance(own.get("across"), dict):  # typed, so it wins
            own["across"] = {
                axis: values for axis, values in flatten(own["across"]).items() if axis not in flatten(value)
            }
    free_form = {key: own.pop(key, None) for key in ("variants", "grid", "across")}  # text, even with a ${ in it
    study = replace(structure(StudyConfig, own, "study."), **free_form)
    _check_arms(study)
    _check_numbers(study)
    return study


def _check_arms(study: StudyConfig) -> None:
    if isinstance(study.variants, str):
        study.variants = [study.variants]
    if not isinstance(study.variants, list | dict | None) or not (study.variants or study.grid):
        raise InputError("A study needs arms. Choose one with study=quick, or list them: study.variants=[relu,swiglu].")
    for key, axes in ("grid", study.grid), ("across", study.across):
        if axes is not None and not (
            isinstance(axes, dict) and all(isinstance(v, list) and v for v in flatten(axes).values())
        ):
            raise InputError(f"study.{key} must give keys with lists of values, such as ffn.ratio: [2, 4].")
    if study.ladder is not None:
        study.ladder = sorted(set(study.ladder))
        if not 2 <= len(study.ladder) <= MAX_RUNGS or not all(0 < w <= 2**20 and w % 2 == 0 for w in study.ladder):
            raise InputError(f"study.ladder must list 2 to {MAX_RUNGS} even widths, such as [32,48,64].")
        if study.across:
            raise InputError("study.ladder and study.across both make cells. Run a ladder for each value instead.")
    if study.tune_rungs is not None and (study.tune_rungs < 1 or not study.ladder):
        raise InputError("study.tune_rungs must be 1 or more, and needs study.ladder.")


def _check_numbers(study: StudyConfig) -> None:
    if study.lrs is not None:
        study.lrs = study.lrs if isinstance(study.lrs, list) else [study.lrs]
        if not study.lrs or not all(isinstance(lr, int | float) and 0 < lr < math.inf for lr in study.lrs):
            raise InputError(f"study.lrs={study.lrs} must be a list of numbers above 0, such as [0.005,0.01,0.02].")
    if not 1 <= study.seeds <= MAX_SEEDS:
        raise InputError(f"study.seeds={study.seeds} must be a count from 1 to {MAX_SEEDS:,}.")
    if study.max_seeds is not None and not study.seeds <= study.max_seeds <= MAX_SEEDS:
        raise InputError(f"study.max_seeds={study.max_seeds} must be from study.seeds={study.seeds} to {MAX_SEEDS:,}.")
    for key, value in ("margin", study.margin), ("tokens_per_param", study.tokens_per_param):
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"study.{key}={value} must be a number above 0.")
    if study.extend < 0 or (study.workers is not None and study.workers < 1):
        raise InputError("study.extend must be 0 or more, and study.workers 1 or more.")
    if study.launcher not in ("local", "slurm", "submitit_local"):
        raise unknown("study.launcher", study.launcher, ("local", "slurm", "submitit_local"))
    if not isinstance(study.slurm, dict | None):
        raise InputError("study.slurm must hold keys, such as study.slurm.partition=gpu.")
