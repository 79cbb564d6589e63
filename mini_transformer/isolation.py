"""Runs code without leaving a trace on the random generators, on torch's precision or on a module's state."""

import os
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from mini_transformer.config.schema import derive_seed

TORCHS_OWN = frozenset(vars(nn.Module())) - {"_buffers"}


class DispatchMode(TorchDispatchMode):
    """Each of torch's operations goes through `call`, in the same parts on every device."""

    def __init__(self) -> None:
        super().__init__()
        self._stances: list[ExitStack] = []

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func._can_decompose():
            return self.call(func, args, kwargs or {})
        with self:  # as for `linear`, which MPS keeps whole
            return func.decompose(*args, **(kwargs or {}))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """torch's way to keep the compiler out would import it, which takes over a second. `__enter__` has another."""
        return False

    def __enter__(self) -> Self:
        self._stances.append(stance := ExitStack())
        if "torch._dynamo" in sys.modules:
            stance.enter_context(torch.compiler.set_stance("force_eager"))
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        with self._stances.pop():
            super().__exit__(*error)


class _NoDraws(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.init.normal_ and kwargs["tensor"].is_meta:
            return kwargs["tensor"]
        return func(*args, **(kwargs or {}))


@contextmanager
def without_memory() -> Iterator[None]:
    """Makes new tensors on the meta device. They get no normal draws, for which torch would import its compiler."""
    with torch.device("meta"), _NoDraws():
        yield


@contextmanager
def seeded(seed: int, name: str) -> Iterator[None]:
    """Seeds the CPU's generators of torch, numpy and Python, and afterwards puts them back."""
    seed, python_state, numpy_state = derive_seed(seed, name), random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed % 2**32)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def seed_device(seed: int, device: torch.device) -> None:
    """Seeds the device and the CPU. `torch.manual_seed` would also record a traceback for each absent device."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def set_deterministic(on: bool) -> None:
    """`torch.use_deterministic_algorithms` would import the compiler, in order to tell that too."""
    torch.set_deterministic_debug_mode("error" if on else "default")


@contextmanager
def matmul_precision(precision: str) -> Iterator[None]:
    """`highest`, or `high` to allow TF32. The caller's own setting comes back, whichever interface made it."""
    backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    by_backend, overall = [backend.fp32_precision for backend in backends], "highest"
    with suppress(RuntimeError):  # the old getter raises once the new interface has been used
        overall = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for backend, value in zip(backends, by_backend):
            backend.fp32_precision = value


@contextmanager
def alone() -> Iterator[None]:
    """Hides torchrun's other processes from code that only some of them run."""
    group = dist.GroupMember.WORLD
    hidden = {name: os.environ.pop(name) for name in ("RANK", "WORLD_SIZE") if name in os.environ}
    dist.GroupMember.WORLD = None
    try:
        yield
    finally:
        dist.GroupMember.WORLD = group
        os.environ.update(hidden)


@contextmanager
def state_restored(module: nn.Module, parameters: bool = True) -> Iterator[None]:
    """Undoes what forward passes do to a module: running statistics, counters, caches, and its mode."""
    scopes = [vars(inner) for inner in module.modules()]
    held = [value for scope in scopes for key, value in scope.items() if key not in TORCHS_OWN]
    attributes = [
        value for value in held if type(value) is Tensor and value.layout == torch.strided and value.is_contiguous()
    ]
    watched = [*module.buffers(), *attributes, *(module.parameters() if parameters else ())]
    tensors = [(tensor, tensor.detach().clone()) for tensor in watched]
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
