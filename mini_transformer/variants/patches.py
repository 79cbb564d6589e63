"""Refuses a user's file that patches this package or torch, since the patch would reach every other arm."""

import inspect
import operator
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch

from mini_transformer.errors import VariantError


def _namespaces() -> list[Any]:
    """The modules that may be patched, and their classes."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("mini_transformer.")]
    modules += [torch, torch.nn, torch.nn.functional, torch.nn.init, torch.optim]
    classes = {value for module in modules for value in vars(module).values() if issubclass(type(value), type)}
    return [*modules, *classes]


def _undo_patches(owner: Any, before: dict[str, object]) -> Iterator[str]:
    """Yields the name of each attribute that was replaced, and of each method that was added."""
    now = dict(vars(owner))
    if len(now) == len(before) and all(map(operator.is_, now.values(), before.values())):
        return
    for name, value in now.items():
        if before.get(name, value) is not value:
            setattr(owner, name, before[name])
            yield f"{owner.__name__}.{name}"
        elif name not in before and isinstance(owner, type) and inspect.isfunction(value):
            delattr(owner, name)
            yield f"{owner.__name__}.{name}"


@contextmanager
def patches_refused(module: str) -> Iterator[None]:
    """Undoes whatever the body patches, and then raises."""
    import_module("torch._dynamo")  # which wraps some of torch's own functions when a library first imports it
    before = [(owner, dict(vars(owner))) for owner in _namespaces()]
    try:
        yield
    finally:
        patched = [name for owner, attributes in before for name in _undo_patches(owner, attributes)]
    if patched:
        raise VariantError(
            f"ffn.module={module} patches {patched[0]}. Write the change as a part of your own, with register_ffn, "
            "register_norm, register_attention or register_optimizer."
        )
