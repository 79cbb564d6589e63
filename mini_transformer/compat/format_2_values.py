"""Format 2 had no witness. It recognised a user's module by its source, and by the values that it left behind."""

import math

import numpy as np
from torch import Tensor

from mini_transformer.config.schema import digest
from mini_transformer.errors import VariantError
from mini_transformer.storage.code import Code
from mini_transformer.variants.imports import IMPORTER, import_name


def require_same_values(code: Code) -> None:
    """Of code that has just been loaded. Later formats store no values."""
    if not code.values:
        return
    now = module_values(code)
    if changed := [name for name, value in code.values.items() if now.get(name) != value]:
        raise VariantError(
            f"ffn.module={code.module} now gives {changed[0]} another value than when its code was copied. "
            "Restore the file or the environment that it reads."
        )


def module_values(code: Code) -> dict[str, str]:
    """A digest of each plain value that the user's modules have left at module level."""
    values = {}
    for name, module in IMPORTER.served.items():
        prefix = "" if name == import_name(code) else f"{name}."
        for key, value in vars(module).items():
            if not key.startswith("__") and (plain := _plain(value)) is not None:
                values[prefix + key] = digest(plain)
    return values


def _plain(value: object) -> object:
    """A value that may have come from a data file or the environment, as JSON. None for any other."""
    if isinstance(value, Tensor | np.ndarray):
        return value.tolist() if math.prod(value.shape) <= 2**20 else float(value.sum())
    if isinstance(value, dict):
        return [_plain(pair) for pair in value.items()] or None
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value] or None
    return value if isinstance(value, int | float | str) else None
