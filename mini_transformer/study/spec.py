"""What a study asks for: its YAML and overrides, as one checked config for each arm."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from mini_transformer.config.compose import build, kept_from_file, presets
from mini_transformer.config.schema import (
    Config,
    Count,
    FFNConfig,
    Positive,
    Settings,
    Whole,
    flatten,
    schema_defaults,
    validated,
)
from mini_transformer.config.values import COMMAND_KEYS, TEXT_KEYS, expanded, listed_words, literal, read_yaml
from mini_transformer.errors import InputError, unknown
from mini_transformer.formats import REMOVED_STUDY_KEYS
from mini_transformer.stats.compare import MAX_ARMS
from mini_transformer.storage.code import Code
from mini_transformer.study.arms import (
    HALF_LR,
    MAIN,
    ArmConfig,
    Point,
    as_settings,
    make_arms,
    points,
    read_checks,
    read_variants,
    rung,
    with_setting,
)
from mini_transformer.study.sizes import SIZE_KEYS, SIZES, Size
from mini_transformer.study.store import COPIES, Stored, read_copy, read_stored

MAX_RUNGS = 20
SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
Seeds = Annotated[Count, Field(le=1000)]
AXES = ("grid", "across", "tune")  # the keys that hold lists of values


@dataclass(kw_only=True)
class StudyConfig:
    name: str = "study"
    variants: Any = None  # FFN names, or names with overrides
    grid: Any = None  # keys with lists of values; every variant is run with every combination
    across: Any = None  # the same, but each combination is a cell with its own baseline
    checks: Any = None  # cells that each change one thing: built-in names, or names with settings
    ladder: list[int] | None = None  # widths, each a cell
    tokens_per_param: Positive = 20.0  # on a ladder
    tune_rungs: Count | None = None  # with muP: how many of the lowest rungs are tuned; None: all
    baseline: str | None = None  # None: the first arm
    pairs: Literal["baseline", "all"] = "baseline"  # what each arm is compared with
    match: str | None = None  # ffn.match for every arm
    equal_flops: bool = False  # each arm gets the steps that make its training FLOPs the baseline's
    equal_time: bool = False  # the same in measured seconds
    lrs: Annotated[list[Positive], Field(min_length=1)] | None = None  # None: half, once and twice each arm's optim.lr
    tune: Any = None  # keys with lists of values that are searched with the LR; each variant stays one arm
    extend: Annotated[Whole, Field(le=100)] | None = None  # how many LRs a search may add to `lrs`; None: 12
    seeds: Seeds = 5
    max_seeds: Seeds | None = None  # undecided arms get more seeds, up to this
    margin: Positive | None = None  # in nats: the gap within which two arms are equivalent
    budget: str | None = None  # a time, such as 20m: the study takes the largest size that should finish within it
    replicate: bool = False  # a win stands only if it repeats on fresh seeds, even without earlier challengers
    scores: list[str] = field(default_factory=list)  # names of scores to report
    metric: str = "loss"  # the score that the verdicts are on
    command: Any = None  # another trainer's command line, with {variant}, {lr} and {seed}
    cwd: str | None = None  # the folder in which the command runs
    pattern: str | None = None  # its last match in a command's output is the result
    files: list[str] = field(default_factory=list)  # further files that a command's result depends on
    higher_is_better: bool | None = None  # of a command's result
    report: bool = True  # False: no page and no figures
    dir: str | None = None
    workers: Annotated[Count, Field(le=10_000)] | None = None
    launcher: Literal["local", "slurm", "submitit_local"] = "local"
    slurm: dict[str, Any] | None = None  # arguments for submitit's update_parameters
    dry_run: bool = False

    @property
    def budget_seconds(self) -> float:
        part = r"\s*(\d*\.?\d+)\s*(s|sec|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?)(?![a-z])"
        if not re.fullmatch(f"({part})+", text := str(self.budget).lower()):
            raise InputError(f"study.budget={self.budget} must be a time with its unit, such as 90s, 20m, 1h30m or 2d.")
        return sum(float(count) * SECONDS[unit[0]] for count, unit in re.findall(part, text))


@dataclass
class StudySpec:
    config: StudyConfig
    shared: Config
    arms: list[ArmConfig]
    modules: dict[str, Code]  # the snapshot of each ffn.module
    notes: list[str]  # about settings that do not act as they may seem to
    settings: Settings  # those that give `shared`
    config_dir: str | None
    stored: Stored  # if the study was read from the folder of an earlier one
    random_start: str | None = None  # why the arms do not get the arch.init=local that was set for all

    @property
    def has_commands(self) -> bool:
        """Whether another trainer makes the runs."""
        return "command" in self.arms[0].own

    def baseline_of(self, arm: ArmConfig) -> ArmConfig:
        return next(other for other in self.arms if (other.label, other.cell) == (self.config.baseline, arm.cell))

    @property
    def baseline(self) -> ArmConfig:
        return self.baseline_of(self.arms[0])


def load_study_spec(overrides: Settings, config_dir: str | None = None, size: Size = SIZES[0]) -> StudySpec:
    """`size` applies only under study.budget."""
    typed_study = {key.removeprefix("study."): value for key, value in overrides.items() if key.startswith("study.")}
    typed = {key: value for key, value in overrides.items() if key.partition(".")[0] != "study"}
    if misplaced := typed.keys() & schema_defaults(StudyConfig).keys():
        raise InputError(f"Unknown key '{min(misplaced)}'. Did you mean 'study.{min(misplaced)}'?")
    file = StudyFile()
    if "study" in overrides:
        file = _read(str(overrides["study"]), config_dir, typed.get("trust_code") is True)
    if file.stored.presets and not config_dir:
        config_dir = str(file.folder / COPIES / file.stored.presets)
    study = _study_config(_without_unwanted_gains(file.own, typed_study, typed), typed_study)
    if "run_dir" in typed or typed.get("overwrite"):
        raise InputError("A study names its runs' folders itself. Set study.dir, to a new folder to start afresh.")
    if "optim.lr" in typed and study.lrs is not None:
        raise InputError("optim.lr would have no effect, since this study tunes it. Set study.lrs=[...] instead.")

    shared = kept_from_file(file.shared, typed, config_dir) | typed
    if study.budget is not None:
        _require_free_size(study, shared, typed)
        shared = shared | size.settings | typed
        if "lrs" not in typed_study and len(study.lrs or []) > 1:
            study.lrs = [size.lr / 2, size.lr, size.lr * 2]
    notes = list(_unused_settings(study, shared, typed, typed_study))
    if study.match and ("ffn.match" not in typed or "match" in typed_study):
        shared["ffn.match"] = study.match
    wants_local_start = shared.get("arch.init") == "local"
    if wants_local_start:  # until the arms are known to be served by it alike
        del shared["arch.init"]
    shared_config = build(shared, config_dir)
    if study.tune_rungs and not shared_config.arch.base_width:
        raise InputError("Without muP the best LR moves with the width, so study.tune_rungs needs arch.base_width.")

    variants = read_variants(study.variants, schema_defaults(StudyConfig))
    if study.command is not None or any("command" in own for _, own in variants):
        commands = _commands(study, variants)
        if unused := [key for key in shared if key not in ("seed", "optim.lr", *COMMAND_KEYS)]:
            notes.append(f"These settings have no effect on another trainer's command: {', '.join(unused)}.")
        study.baseline = _baseline(study, {name: name for name in commands}, typed_study)
        arms = [ArmConfig(name, own, shared_config) for name, own in commands.items()]
        return StudySpec(study, shared_config, arms, {}, notes, shared, config_dir, file.stored)
    _refuse_set(study, ("pattern", "cwd", "files", "higher_is_better"), "needs study.command")

    cells = [rung(shared_config.model, width) for width in study.ladder] if study.ladder else points(study.across)
    if study.checks:
        cells = [MAIN]

    options = flatten(study.tune or {})
    gains = [validated(FFNConfig, {"gain": gain}, "study.tune.ffn.").gain for gain in options.pop("ffn.gain", [])]
    if gains and shared_config.ffn.gain != 1:
        raise InputError("ffn.gain is both set and in study.tune. Remove one of them.")

    def arms_in(cells: list[Point]) -> list[ArmConfig]:
        arms = make_arms(variants, points(study.grid), cells, points(options), shared, config_dir)
        arms = [replace(arm, lrs=arm.starting_lrs(arm.config.optim.lr, study.lrs)) for arm in arms]
        return [replace(arm, gains=arm.starting_gains(gains, study.lrs)) for arm in arms]

    arms, random_start = arms_in(cells), None
    checks = read_checks(study.checks, shared_config)
    from mini_transformer.plugins.snapshot import register_again  # only now, so that a typo need not wait for torch
    from mini_transformer.study.labels import choose_ffns, why_not_local_start

    modules = {module: read_copy(file.folder, name) for module, name in file.stored.modules.items()}
    for module in shared_config.ffn.modules if "ffn.module" in typed else []:
        modules.pop(module, None)  # so that the file is read as it is now
    for name in file.stored.pickles:
        register_again(read_copy(file.folder, name))
    if wants_local_start and not (random_start := why_not_local_start(arms, modules)):
        shared["arch.init"] = "local"
        for check in checks:
            if "arch.init" not in check.settings and (reason := why_not_local_start(arms_in([check]), modules)):
                check.settings["arch.init"] = shared_config.arch.init
                notes.append(f"The check {check.name} also starts at random, since {reason}.")
        shared_config, arms = build(shared, config_dir), arms_in(cells)
    for check in checks:
        if check != HALF_LR and _searches(arms_in([check])) == _searches(arms):
            notes.append(f"The check {check.name} is left out, since it would change nothing.")
        else:
            cells.append(check)
    if checks:
        arms = arms_in(cells)
    arms = choose_ffns(arms, shared, modules)
    notes += _overridden_settings(arms, shared_config, typed)
    labels = {name: arm.label for arm in arms for name in (arm.label, arm.name)}
    study.baseline = _baseline(study, labels, typed_study)
    return StudySpec(study, shared_config, arms, modules, notes, shared, config_dir, file.stored, random_start)


def _searches(arms: list[ArmConfig]) -> list[tuple[Config, list[float], list[float]]]:
    """What each arm trains, with the LRs and gains that it tries."""
    return [(arm.config, arm.lrs, arm.gains) for arm in arms]


def _require_free_size(study: StudyConfig, shared: Settings, typed: Settings) -> None:
    _ = study.budget_seconds
    fixed_by = [key for key in ("model", *SIZE_KEYS) if key in typed]
    fixed_by += ["init_from"] * bool(shared.get("init_from")) + ["study.ladder"] * bool(study.ladder)
    if fixed_by:
        raise InputError(f"study.budget and {fixed_by[0]} both set the size. Leave one of them out.")


def _commands(study: StudyConfig, variants: list[tuple[str, Settings]]) -> dict[str, Settings]:
    ours_only = (*AXES, "checks", "ladder", "match", "equal_flops", "equal_time", "scores", "metric", "budget")
    _refuse_set(study, ours_only, "is for the built-in trainer, and cannot be used with a command")
    commands: dict[str, Settings] = {}
    for name, own in variants:
        own = {key: value for key, value in own.items() if (key, value) != ("ffn", name)}
        if others := set(own) - {"command", "optim.lr"}:
            raise InputError(
                f"The arm '{name}' sets {min(others)}, which a command cannot take. Give it its own command."
            )
        if name in commands:
            raise InputError(f"Two arms are named '{name}'. Give each its own name.")
        commands[name] = {"command": study.command} | own
        if commands[name]["command"] is None:
            raise InputError(f"The arm '{name}' has no command, and another has. Give it one, or set study.command.")
    if len(commands) > MAX_ARMS:
        raise InputError(f"This study has more than the limit of {MAX_ARMS} arms. Split it.")
    return commands


def _refuse_set(study: StudyConfig, keys: tuple[str, ...], why: str) -> None:
    for key in keys:
        if getattr(study, key) and getattr(study, key) != schema_defaults(StudyConfig)[key]:
            raise InputError(f"study.{key} {why}.")


def _baseline(study: StudyConfig, labels: dict[str, str], typed_study: Settings) -> str:
    """Its label. A file's baseline need not be among arms that were typed in place of the file's."""
    if study.baseline in labels:
        return labels[study.baseline]
    arms_were_typed = any(key.startswith(("variants", "grid")) for key in typed_study)
    if study.baseline is not None and ("baseline" in typed_study or not arms_were_typed):
        raise unknown("study.baseline", study.baseline, dict.fromkeys(labels.values()))
    return next(iter(labels.values()))


def _unused_settings(study: StudyConfig, shared: Settings, typed: Settings, typed_study: Settings) -> Iterator[str]:
    if study.ladder and "train.steps" in shared:
        yield "On a ladder train.steps has no effect: each rung's steps follow from study.tokens_per_param."
    if study.lrs is not None and "optim.lr" in shared:
        yield f"optim.lr={shared['optim.lr']} has no effect, since study.lrs gives the learning rates."
    if study.match and shared.get("ffn.match", study.match) != study.match:
        if "ffn.match" in typed and "match" not in typed_study:
            yield f"study.match={study.match} has no effect, since ffn.match={typed['ffn.match']} was typed."
        else:
            yield f"ffn.match={shared['ffn.match']} has no effect, since study.match={study.match} decides that."


def _overridden_settings(arms: list[ArmConfig], shared: Config, typed: Settings) -> Iterator[str]:
    for key in filter(schema_defaults(Config).__contains__, typed):
        if all(attrgetter(key)(arm.config) != attrgetter(key)(shared) for arm in arms):
            yield f"{key}={typed[key]} has no effect, since every arm has a value of its own."
    for arm in arms:
        if arm.resize and arm.config.ffn.hidden:
            yield f"In {arm.label}, ffn.hidden={arm.config.ffn.hidden} has no effect, since resize sets the width."


@dataclass
class StudyFile:
    own: Settings = field(default_factory=dict)  # the study's keys
    shared: Settings = field(default_factory=dict)  # its overrides for every run
    folder: Path = Path()
    stored: Stored = field(default_factory=Stored)


def _read(name: str, config_dir: str | None, trust_code: bool) -> StudyFile:
    known = presets("study", config_dir)
    if name not in known and not name.lower().endswith((".yaml", ".yml")):
        raise InputError(f"{unknown('study', name, known)} For your own, give the path of a .yaml file.")
    path = known.get(name) or Path(name).expanduser()
    tree = read_yaml(path)
    stored = Stored()
    if "stored" in tree:
        stored = read_stored(path, tree, trust_code)
        del tree["stored"]
    nested = isinstance(tree.get("study"), dict)  # laid out as a whole config, with the study as one section
    own = tree.pop("study") if nested else tree
    shared = as_settings(tree if nested else {}) | as_settings(own.pop("overrides", None))
    own = {"name": path.stem} | {key: value for key, value in own.items() if key not in REMOVED_STUDY_KEYS}
    own = {key: literal(value) if f"study.{key}" in TEXT_KEYS else value for key, value in own.items()}
    return StudyFile(own, shared, path.parent, stored)


def _without_unwanted_gains(own: Settings, typed_study: Settings, typed: Settings) -> Settings:
    """Typing one LR, a gain or another trainer's command turns the file's search for the gain off."""
    lrs = typed_study.get("lrs")
    has_one_lr = lrs is not None and (not isinstance(lrs, list) or len(lrs) == 1)
    if not (has_one_lr or "ffn.gain" in typed or "command" in typed_study) or not isinstance(own.get("tune"), dict):
        return own
    return own | {"tune": {key: values for key, values in flatten(own["tune"]).items() if key != "ffn.gain"} or None}


def _study_config(own: Settings, typed: Settings) -> StudyConfig:
    if "seeds" in typed:
        own.pop("max_seeds", None)  # on the command line, it clears the file's max_seeds
    if "metric" in typed and typed["metric"] != own.get("metric", "loss"):
        own.pop("margin", None)  # the file's margin is in the unit of the file's metric
    for key, value in typed.items():
        name, _, inner = key.partition(".")
        if inner and name in AXES:
            value = flatten(own.get(name) or {}) | {inner: value}
        elif inner and name == "checks":
            value = with_setting(own.get(name), inner, value)
        elif inner and name == "slurm":
            value = (own.get(name) or {}) | {inner: value}
        own[name] = value
        if name == "grid" and isinstance(value, dict) and isinstance(own.get("across"), dict):  # typed, so it wins
            own["across"] = {
                axis: values for axis, values in flatten(own["across"]).items() if axis not in flatten(value)
            }
    free_form = {key: own.pop(key, None) for key in ("variants", "checks", *AXES)}  # text, even with a ${ in it
    for key in "lrs", "scores", "files":  # a single value needs no brackets
        if (value := own.pop(key, None)) is not None:
            own[key] = value if isinstance(value, list) else [value]
    study = replace(validated(StudyConfig, expanded(own, {}), "study."), **free_form)
    if isinstance(study.command, str) and study.command.startswith("["):  # a list, typed on the command line
        study.command = listed_words(study.command)
    _check_arms(study)
    if study.max_seeds is not None and study.max_seeds < study.seeds:
        raise InputError(f"study.max_seeds={study.max_seeds} must be at least study.seeds={study.seeds}.")
    return study


def _check_arms(study: StudyConfig) -> None:
    if isinstance(study.variants, str):
        study.variants = [study.variants]
    if not isinstance(study.variants, list | dict | None) or not (study.variants or study.grid):
        raise InputError("A study needs arms. Choose one with study=quick, or list them: study.variants=[relu,swiglu].")
    for key in AXES:
        if (axes := getattr(study, key)) is not None and not _holds_lists(axes):
            raise InputError(f"study.{key} must give keys with lists of values, such as ffn.ratio: [2, 4].")
    if refused := {"optim.lr", "ffn", "ffn.name"} & set(flatten(study.tune or {})):
        raise InputError(
            f"study.tune cannot hold {min(refused)}. Set LRs with study.lrs, and FFNs with study.variants."
        )
    if study.ladder is not None:
        study.ladder = sorted(set(study.ladder))
        if not 2 <= len(study.ladder) <= MAX_RUNGS or not all(0 < w <= 2**20 and w % 2 == 0 for w in study.ladder):
            raise InputError(f"study.ladder must list 2 to {MAX_RUNGS} even widths, such as [32,48,64].")
        _refuse_set(
            study, ("metric",), "cannot be used on a ladder, whose multipliers are of the loss. Use study.scores"
        )
        if study.across:
            raise InputError("study.ladder and study.across both make cells. Run a ladder for each value instead.")
    if study.checks and (study.ladder or study.across):
        raise InputError("study.checks makes cells, as study.ladder and study.across do. Choose one of them.")
    if study.equal_flops and study.equal_time:
        raise InputError("study.equal_flops and study.equal_time both set the arms' steps. Choose one.")
    if study.tune_rungs and not study.ladder:
        raise InputError("study.tune_rungs needs study.ladder.")


def _holds_lists(axes: object) -> bool:
    return isinstance(axes, dict) and all(isinstance(values, list) and values for values in flatten(axes).values())
