"""Refuses a user's file that patches this package or torch, since the patch would reach every other arm."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

import torch

from mini_transformer.errors import VariantError

Attributes = dict[tuple[object, str], object]  # by a class or a module, and the name of its attribute


def _attributes() -> Attributes:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("mini_transformer.")]
    modules += [torch, torch.nn, torch.nn.functional, torch.nn.init, torch.optim]
    classes = [value for module in modules for value in vars(module).values() if issubclass(type(value), type)]
    return {(owner, name): value for owner in {*modules, *classes} for name, value in vars(owner).items()}


@contextmanager
def patches_refused(module: str) -> Iterator[None]:
    """Undoes whatever the body patches, and then raises."""
    import_module("torch._dynamo")  # which wraps some of torch's own functions when a library first imports it
    before = _attributes()
    classes = {owner for owner, _ in before if isinstance(owner, type)}
    try:
        yield
    finally:
        patched = []
        for (owner, name), value in _attributes().items():
            is_replaced = before.get((owner, name), value) is not value
            is_new_method = (owner, name) not in before and owner in classes and inspect.isfunction(value)
            if is_replaced or is_new_method:
                patched.append((owner, name))
        for owner, name in patched:
            if (owner, name) in before:
                setattr(owner, name, before[owner, name])
            else:
                delattr(owner, name)
    if patched:
        owner, name = patched[0]
        raise VariantError(
            f"ffn.module={module} patches {getattr(owner, '__name__', owner)}.{name}. Write the change as a part of "
            "your own, with register_ffn, register_norm, register_attention or register_optimizer."
        )
