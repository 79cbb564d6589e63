"""A variant's `tensor_roles`, such as {"router.*": {"optimizer": "adamw", "lr": 0.1}}."""

import math
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from torch import nn

from mini_transformer.errors import VariantError


@dataclass(frozen=True)
class Declared:
    """None leaves a tensor as its use in the forward pass would have it."""

    optimizer: str | None = None
    lr: float | None = None  # as a multiple of optim.lr
    decay: bool | None = None


def declared_roles(ffns: dict[str, nn.Module]) -> tuple[dict[str, Declared], list[str]]:
    """By a tensor's name in the model, and the patterns that match nothing. `ffns` are by their names in the model.

    A later pattern wins over an earlier one, and a module over those inside it.
    """
    declared: dict[str, Declared] = {}
    matched: dict[str, bool] = {}
    modules = [named for path, ffn in ffns.items() for named in ffn.named_modules(prefix=path)]
    for path, module in reversed(modules):
        for pattern, wishes in _checked(getattr(module, "tensor_roles", {})).items():
            names = [f"{path}.{name}" for name, _ in module.named_parameters() if fnmatchcase(name, pattern)]
            matched[pattern] = matched.get(pattern, False) or bool(names)
            declared |= {name: replace(declared.get(name, Declared()), **wishes) for name in names}
    return declared, [pattern for pattern in matched if not matched[pattern]]


def _checked(table: object) -> dict[str, dict]:
    if not isinstance(table, dict) or not all(isinstance(key, str) and isinstance(table[key], dict) for key in table):
        raise VariantError('tensor_roles must be a dict such as {"router.*": {"optimizer": "adamw", "lr": 0.1}}.')
    for pattern, wishes in table.items():
        for key, value in wishes.items():
            is_valid = {
                "optimizer": value in ("adamw", "muon"),
                "lr": isinstance(value, int | float) and 0 <= value < math.inf,
                "decay": isinstance(value, int | float) and value in (0, 1),
            }
            if not is_valid.get(key):
                raise VariantError(
                    f"tensor_roles gives '{pattern}' {key}={value!r}. It takes optimizer ('adamw' or 'muon'), "
                    "lr (a multiple of optim.lr, 0 or more) and decay (True or False)."
                )
    return table
