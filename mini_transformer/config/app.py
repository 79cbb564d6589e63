"""The commands that take a config are Hydra apps, with its flags, sweepers and launchers."""

import json
import math
import os
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, cast

import hydra
import yaml
from hydra._internal.utils import get_args_parser
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mini_transformer.config.compose import CONFIGS, unquoted
from mini_transformer.config.schema import MISSING, Config, Settings, flatten, schema_defaults, unflatten
from mini_transformer.config.sweeps import to_hydra_overrides
from mini_transformer.config.typed import to_config
from mini_transformer.console import refuse, say
from mini_transformer.errors import BAD_INPUT, DIVERGED, InputError, first_line


class Done(NamedTuple):
    """How a job ended."""

    status: int
    val_loss: float = math.inf


# Takes a job's config, and whether its run_dir is shared by the jobs of a sweep.
JobFunction = Callable[[Config, bool], Done]


def run_app(task: JobFunction, argv: list[str]) -> int:
    parser = get_args_parser()
    parser.add_argument("--trust-code", action="store_true")
    args = parser.parse_intermixed_args(argv)
    config_dir = args.config_dir and os.path.expanduser(args.config_dir)
    flags = [arg for arg in argv if arg not in (*args.overrides, "--trust-code")]
    flags += ["--config-dir", config_dir] if config_dir else []
    if args.shell_completion:
        _call_hydra(lambda _: None, [*args.overrides, *flags], set())
        return 0
    if args.config_name or args.config_path:
        raise InputError("The config always starts from the shipped presets. Give your own as experiment=FILE.yaml.")
    multirun = args.multirun or any(item.lstrip("+") == "hydra.mode=MULTIRUN" for item in args.overrides)
    overrides = [*args.overrides, *(["trust_code=true"] if args.trust_code else [])]
    with _own_store(), tempfile.TemporaryDirectory(dir=_shared_disk(multirun)) as outcomes:
        sweep = to_hydra_overrides(overrides, config_dir, multirun)
        job = _Job(task, sweep.swept, Path(outcomes).absolute())
        _call_hydra(lambda composed: job(composed), [*sweep.overrides, *flags], sweep.required)
        return job.sum_up()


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
    """Says how each job ends, and leaves a note of it, since a job that raised or exited would end the sweep."""

    task: JobFunction
    swept: list[str]
    outcomes: Path

    def __call__(self, composed: DictConfig) -> float:
        """Returns the validation loss, for a sweeper. It is inf for a run that has none."""
        context = HydraConfig.get()
        searched = [key.lstrip("+") for key in context.sweeper.get("params") or ()]
        several = context.mode == RunMode.MULTIRUN and bool(self.swept or searched)
        overrides = cast(list[str], OmegaConf.to_container(context.overrides.task))  # with nothing expanded
        pairs = [item.lstrip("+").partition("=") for item in overrides]
        label = " ".join(
            f"{key}={unquoted(text)}"
            for key, _, text in pairs
            if {key, key.removesuffix(".name")} & {*self.swept, *searched}
        )
        number = context.job.num + 1 if several else 0
        if several:
            say(f"\nJob {number}: {label}", "bold")
        try:
            values = flatten(cast(Settings, OmegaConf.to_container(composed)))
            names_its_own_folder = OmegaConf.is_interpolation(OmegaConf.create([values.get("run_dir")]), 0)
            done = self.task(to_config(values), several and not names_its_own_folder)
        except InputError as error:
            refuse(error)
            done = Done(BAD_INPUT)
        (self.outcomes / f"{number:09d}-{uuid.uuid4().hex}").write_text(json.dumps([*done, label]))
        return done.val_loss

    def sum_up(self) -> int:
        """The exit status: the lowest that is not 0."""
        ended = [json.loads(path.read_text()) for path in sorted(self.outcomes.iterdir())]
        words = {BAD_INPUT: "refused", DIVERGED: "diverged"}
        lines = [
            f"  {words.get(status, f'{loss:.4f}'):>8}  {label}"
            for status, loss, label in ended
            if status or loss < math.inf
        ]
        if len(ended) > 1 and lines:
            say("\n".join(["\nValidation losses:", *lines]))
        return min((status for status, _, _ in ended if status), default=0)
