"""The commands that take a config are Hydra apps, with Hydra's flags, sweepers and launchers."""

import itertools
import json
import math
import os
import re
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, cast

import hydra
import yaml
from hydra._internal.utils import get_args_parser
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import ChoiceSweep, Override, RangeSweep
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mini_transformer.config.compose import (
    CONFIGS,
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
from mini_transformer.config.help import run_help
from mini_transformer.config.schema import (
    GROUPS,
    MISSING,
    OPTIONS,
    Config,
    Settings,
    flatten,
    require_key,
    schema_defaults,
    unflatten,
)
from mini_transformer.config.values import TEXT_KEYS, as_text, read_yaml, to_config
from mini_transformer.console import briefly, refuse, say
from mini_transformer.errors import BAD_INPUT, InputError, first_line, unknown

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
            prefix = "++" if key.startswith(OPTIONS) else ""
            text, count = _value(key, text, multirun)
        sweep.overrides.append(f"{prefix}{key}={text}")
        if count > 1:
            sweep.swept.append(key)
        jobs *= count
    if jobs > MAX_JOBS and not is_search:  # a searching sweeper only samples from a range
        raise InputError(f"This sweep is past the limit of {MAX_JOBS:,} jobs. Give it fewer values.")
    return sweep


def _value(key: str, text: str, multirun: bool) -> tuple[str, int]:
    """Returns the value as Hydra should see it, and the number of values that it stands for."""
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


class Done(NamedTuple):
    """How a job ended."""

    status: int
    val_loss: float = math.inf
    run_dir: str | None = None


class SweptJob(NamedTuple):
    values: dict[str, str]  # of the keys that were swept, as they were typed
    status: int
    run_dir: str | None
    sweep_dir: str


class EndedSweep(NamedTuple):
    folder: Path
    jobs: list[SweptJob]
    shared: list[str]  # the arguments that all the jobs had


# Takes a job's config, and whether its run_dir is shared by the jobs of a sweep.
JobFunction = Callable[[Config, bool], Done]


def run_app(task: JobFunction, argv: list[str], sum_up: Callable[[EndedSweep], None] | None = None) -> int:
    """Returns the lowest status that is not 0. With `sum_up`, a sweep's jobs say less, and it is called after them."""
    parser = get_args_parser()
    parser.add_argument("--trust-code", action="store_true")
    args = parser.parse_intermixed_args(argv)
    config_dir = args.config_dir and os.path.expanduser(args.config_dir)
    flags = [arg for arg in argv if arg not in (*args.overrides, "--trust-code")]
    dir_flags = ["--config-dir", config_dir] if config_dir else []
    if args.shell_completion:
        _call_hydra(lambda _: None, [*args.overrides, *flags, *dir_flags], set())
        return 0
    if args.help:
        say(run_help(config_dir))
        return 0
    if args.config_name or args.config_path:
        raise InputError("The config always starts from the shipped presets. Give your own as experiment=FILE.yaml.")
    multirun = args.multirun or any(item.lstrip("+") == "hydra.mode=MULTIRUN" for item in args.overrides)
    overrides = [*args.overrides, *(["trust_code=true"] if args.trust_code else [])]
    with _own_store(), tempfile.TemporaryDirectory(dir=_shared_disk(multirun)) as outcomes:
        sweep = to_hydra_overrides(overrides, config_dir, multirun)
        job = _Job(task, sweep.swept, Path(outcomes).absolute(), is_brief=sum_up is not None)
        _call_hydra(lambda composed: job(composed), [*sweep.overrides, *flags, *dir_flags], sweep.required)
        jobs = [SweptJob(*json.loads(path.read_text())) for path in sorted(Path(outcomes).iterdir())]
    if sum_up and jobs and jobs[0].values:
        not_shared = *jobs[0].values, "run_dir", "overwrite"
        shared = [item for item in overrides if not FOR_HYDRA.match(item) and _key(item) not in not_shared]
        sum_up(EndedSweep(Path(jobs[0].sweep_dir), jobs, [*shared, *dir_flags]))
    return min((job.status for job in jobs if job.status), default=0)


def _key(override: str) -> str:
    return override.lstrip("+").partition("=")[0]


def _shared_disk(multirun: bool) -> Path | None:
    """A launcher's jobs may run on other machines, which see Hydra's own folder."""
    if not multirun:
        return None
    try:
        Path("multirun").mkdir(exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make Hydra's folder, multirun: {error.strerror}. Work in another folder.") from None
    return Path("multirun")


@contextmanager
def _own_store() -> Iterator[None]:
    store = ConfigStore.instance()
    try:
        yield
    finally:
        for group in "ffn", "typed_ffn", "experiment":
            store.repo.pop(group, None)


def _call_hydra(function: Callable[[DictConfig], object], argv: list[str], required: set[str]) -> None:
    defaults = schema_defaults(Config) | dict.fromkeys(required, MISSING)  # merging would let a default win over ???
    ConfigStore.instance().store("schema", unflatten(defaults))
    before, sys.argv = sys.argv, [sys.argv[0], *argv]
    full_error = os.environ.get("HYDRA_FULL_ERROR", "0")
    os.environ["HYDRA_FULL_ERROR"] = "1"  # or Hydra would print its errors, and exit with 1
    try:
        hydra.main(str(CONFIGS), "config", version_base="1.3")(function)()
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise InputError(f"Cannot compose the config: {first_line(error)}.") from None
    except SystemExit as stop:
        if stop.code:
            raise
    finally:
        sys.argv, os.environ["HYDRA_FULL_ERROR"] = before, full_error


@dataclass
class _Job:
    """Leaves a note of how each job ends, since a job that raised or exited would end the sweep."""

    task: JobFunction
    swept: list[str]
    outcomes: Path
    is_brief: bool  # in a sweep

    def __call__(self, composed: DictConfig) -> float:
        """Returns the validation loss, for a sweeper. It is inf for a run that has none."""
        context = HydraConfig.get()
        varied = {*self.swept, *map(_key, context.sweeper.get("params") or ())}
        several = context.mode == RunMode.MULTIRUN and bool(varied)
        overrides = cast(list[str], OmegaConf.to_container(context.overrides.task))  # with nothing expanded
        typed = {_key(item): unquoted(item.partition("=")[2]) for item in overrides}
        swept = {key: text for key, text in typed.items() if several and {key, key.removesuffix(".name")} & varied}
        number = context.job.num + 1 if several else 0
        if several:
            say(f"\nJob {number}: {' '.join(map('='.join, swept.items()))}", "bold")
        try:
            values = flatten(cast(Settings, OmegaConf.to_container(composed)))
            names_its_own_folder = OmegaConf.is_interpolation(OmegaConf.create([values.get("run_dir")]), 0)
            with briefly() if several and self.is_brief else nullcontext():
                done = self.task(to_config(values), several and not names_its_own_folder)
        except InputError as error:
            refuse(error)
            done = Done(BAD_INPUT)
        ended = SweptJob(swept, done.status, done.run_dir, context.sweep.dir if several else "")
        (self.outcomes / f"{number:09d}-{uuid.uuid4().hex}").write_text(json.dumps(ended))
        return done.val_loss
