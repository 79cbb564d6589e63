"""Running a user's FFN outside training, without changing it."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def state_restored(module: nn.Module) -> Iterator[None]:
    """Undoes what forward passes do to a module: running statistics, counters, caches, and its mode."""
    tensors = [(tensor, tensor.detach().clone()) for tensor in (*module.parameters(), *module.buffers())]
    states = [(inner, dict(vars(inner)), dict(inner._buffers)) for inner in module.modules()]
    try:
        yield
    finally:
        for tensor, value in tensors:
            tensor.data.copy_(value)
        for inner, attributes, buffers in states:
            vars(inner).clear()
            vars(inner).update(attributes)
            inner._buffers.update(buffers)
