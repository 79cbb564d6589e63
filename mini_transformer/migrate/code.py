"""How formats 1 and 2 recognised a user's code."""

import ast
import inspect
import math
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor

from mini_transformer.config.schema import digest
from mini_transformer.variants.imports import IMPORTER, import_name
from mini_transformer.variants.lookup import Variants
from mini_transformer.variants.registry import Classes
from mini_transformer.variants.snapshot import load_code


def format_1_digest(classes: Classes) -> str:
    """It misses many edits."""
    try:
        return digest([list(_source(cls, set())) for cls in classes.values()])
    except (ValueError, RecursionError):  # that format could not have stored this code
        return ""


def _source(item: Any, seen: set[int]) -> Iterator[str]:
    item = getattr(item, "__func__", getattr(item, "fget", item))  # static methods and properties
    if isinstance(item, int | float | str | tuple | list):
        yield repr(item)
    elif id(item) in seen:
        return
    elif inspect.isclass(item):
        seen.add(id(item))
        for cls in item.__mro__:
            if not cls.__module__.startswith(("torch.", "builtins")):
                for name, member in vars(cls).items():
                    if callable(member) or not name.startswith("__"):
                        yield from _source(member, seen)
    elif inspect.isfunction(item):
        seen.add(id(item))
        text = repr((item.__code__.co_code, item.__code__.co_names, item.__code__.co_consts))  # typed at a prompt
        with suppress(OSError, SyntaxError):
            text = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(item))))
        yield text
        scope = inspect.getclosurevars(item)
        for _, used in sorted({**scope.globals, **scope.nonlocals}.items()):
            if getattr(used, "__module__", item.__module__) == item.__module__:
                yield from _source(used, seen)
    elif callable(item):
        yield getattr(item, "__name__", None) or repr(item)


def changed_value(stored: dict[str, str], variants: Variants) -> str | None:
    """Format 2 kept a digest of each plain value that the user's modules left behind when they were imported."""
    if not stored or not variants.code:
        return None
    load_code(variants.code)
    entries = [import_name(entry, module) for entry, module in variants.code.entries.items() if module]
    now = {
        (key if name in entries else f"{name}.{key}"): digest(_plain(value))
        for name, module in IMPORTER.served.items()
        for key, value in vars(module).items()
        if not key.startswith("__")
    }
    return next((name for name, value in stored.items() if now.get(name) != value), None)


def _plain(value: object) -> object:
    """A value that may have come from a data file or the environment, as JSON. None for any other."""
    if isinstance(value, Tensor | np.ndarray):
        return value.tolist() if math.prod(value.shape) <= 2**20 else float(value.sum())
    if isinstance(value, dict):
        return [_plain(pair) for pair in value.items()] or None
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value] or None
    return value if isinstance(value, int | float | str) else None
