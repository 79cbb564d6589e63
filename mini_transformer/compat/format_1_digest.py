"""How format 1 recognised a user's variant. It misses many edits, and serves only the runs that it stored."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from mini_transformer.config.schema import digest
from mini_transformer.variants.registry import Classes


def format_1_digest(classes: Classes) -> str:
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
