"""`study.checks`: cells that each repeat the main comparison with one thing changed."""

from typing import Any

from mini_transformer.config.schema import Config, Settings
from mini_transformer.errors import InputError, unknown
from mini_transformer.study.arms import Point, as_settings

MAIN = Point({}, {"": "main"})


def _built_in(main: Config) -> dict[str, Settings]:
    model = main.model
    return {
        "adamw": {"optim.name": "adamw"},
        "longer": {"train.steps": 4 * main.train.steps},
        "wider": {"model.d_model": 2 * model.d_model, "model.n_heads": 2 * model.n_heads},
        "deeper": {"model.n_layers": 2 * model.n_layers},
        "random_start": {"arch.init": "fan_in" if main.arch.init == "local" else main.arch.init},
    }


def _by_name(checks: Any) -> dict[str, Any]:
    """A built-in check has no settings."""
    found: dict[str, Any] = {}
    for item in checks if isinstance(checks, list) else [checks or {}]:
        found |= {str(name): given for name, given in item.items()} if isinstance(item, dict) else {str(item): None}
    return found


def with_setting(checks: Any, typed: str, value: object) -> dict[str, Any]:
    """After `study.checks.NAME.KEY=VALUE` on the command line."""
    found, (name, _, key) = _by_name(checks), typed.partition(".")
    return found | {name: as_settings(found.get(name)) | {key: value} if key else value}


def read_checks(checks: Any, main: Config) -> list[Point]:
    built_in, found = _built_in(main), []
    for name, given in _by_name(checks).items():
        if name == MAIN.name:
            raise InputError(f"A check cannot be named {name}, which is the cell that it checks.")
        if not given and name not in built_in:
            raise InputError(f"{unknown('study.checks', name, built_in)} Give a check of your own its settings.")
        found.append(Point(as_settings(given) if given else built_in[name], {"": name}))
    return found
