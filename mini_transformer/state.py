"""Running a user's FFN without changing it."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

TORCHS_OWN = frozenset(vars(nn.Module())) - {"_buffers"}


@contextmanager
def state_restored(module: nn.Module, parameters: bool = True) -> Iterator[None]:
    """Undoes what forward passes do to a module: running statistics, counters, caches, and its mode."""
    watched = [*module.buffers(), *module.parameters()] if parameters else list(module.buffers())
    tensors = [(tensor, tensor.detach().clone()) for tensor in watched]
    scopes = [vars(inner) for inner in module.modules()]
    held = [value for scope in scopes for key, value in scope.items() if key not in TORCHS_OWN]
    dicts = [(value, dict(value)) for value in (*scopes, *held) if type(value) is dict]
    lists = [(value, list(value)) for value in held if type(value) is list]
    try:
        yield
    finally:
        for tensor, value in tensors:
            tensor.data.copy_(value)
        for mapping, entries in dicts:
            mapping.clear()
            mapping.update(entries)
        for sequence, items in lists:
            sequence[:] = items
