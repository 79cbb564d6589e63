"""A user's file may patch our classes, or torch's layers. A patch holds only while that file's variant runs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

import torch

Patches = dict[tuple[object, str], object]  # by a class or a module, and the name of its attribute
ABSENT = object()
CACHES = ("__annotations__", "__slotnames__")  # which Python adds to a class by itself
SHARED = tuple(f"mini_transformer.{part}." for part in ("model", "fairness", "training", "data"))


def _attributes() -> Patches:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(SHARED)]
    found: Patches = {}
    for module in *modules, torch.nn, torch.nn.functional:
        for name, value in vars(module).items():
            found[module, name] = value
            if isinstance(value, type) and value.__module__.startswith(SHARED):
                found |= {(value, key): member for key, member in vars(value).items()}
            elif isinstance(value, type) and "forward" in vars(value):
                found[value, "forward"] = vars(value)["forward"]
    return found


@contextmanager
def taken_back() -> Iterator[Patches]:
    """Undoes what the body patches, and leaves that in the dict that it yields."""
    import_module("mini_transformer.training.step")  # with all that a step uses, so that patches to those are seen
    before, patches = _attributes(), Patches()
    owners = {owner for owner, _ in before if not isinstance(owner, ModuleType)}
    try:
        yield patches
    finally:
        for (owner, name), value in _attributes().items():
            is_known = (owner, name) in before or (owner in owners and name not in CACHES)
            if is_known and before.get((owner, name), ABSENT) is not value:
                patches[owner, name] = value
        _apply({key: before.get(key, ABSENT) for key in patches})


@contextmanager
def applied(patches: Patches) -> Iterator[None]:
    before = {(owner, name): vars(owner).get(name, ABSENT) for owner, name in patches}
    _apply(patches)
    try:
        yield
    finally:
        _apply(before)


def _apply(patches: Patches) -> None:
    for (owner, name), value in patches.items():
        if value is ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, value)
