"""What a user's code remembers outside its parameters and buffers, such as a counter. It is saved with the weights."""

import base64
import inspect
import io
import pickle
from collections.abc import Container, Iterable, Iterator
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn
from torch.serialization import default_restore_location

from mini_transformer.fairness.build import GPT
from mini_transformer.isolation import TORCHS_OWN
from mini_transformer.plugins.imports import IMPORTER, is_users

MAX_BYTES = 2**25  # it is kept in the header of a safetensors file
NOT_STATE = TORCHS_OWN | {"_buffers", "_abc_impl", "forward"}
Slot = tuple[Any, str]  # an object, and the name of one of its attributes
Reached = dict[int, tuple[str, Any]]  # each object with its name, by its id


class CannotBeSaved(Exception):
    """Its message is the name of what has changed."""


class PythonState:
    """Tracks a model's Python state. It is made before the first pass, so that it knows what has changed."""

    def __init__(self, model: GPT, owners: dict[str, Any] | None = None, elsewhere: Iterable[object] = ()) -> None:
        """`owners` are the objects to watch, if not the model's own modules. The caller saves those in `elsewhere`."""
        self.elsewhere = {id(value): value for value in elsewhere}
        self.model, self.owners = model, model.own_modules if owners is None else owners
        self.at_first = self._contents()

    @property
    def device(self) -> torch.device:
        return self.model.tokens.weight.device

    def _slots(self) -> dict[str, Slot]:
        self.reached: Reached = {}
        return dict(slot for path, owner in self.owners.items() for slot in _slots(path, owner, self.reached))

    def _contents(self) -> dict[str, object]:
        return {name: _content(getattr(*slot), self.elsewhere) for name, slot in self._slots().items()}

    def save(self) -> str:
        """What has changed, as text that holds no code. Empty if nothing has."""
        slots = self._slots()
        names = [name for name, content in self._contents().items() if content not in (None, self.at_first.get(name))]
        changed = {name: getattr(*slots[name]) for name in sorted(names)}
        if odd := [name for name, value in changed.items() if not is_plain(value)]:
            raise CannotBeSaved(odd[0])
        if len(saved := dump_plain(changed)) > MAX_BYTES:
            raise CannotBeSaved(", ".join(changed))
        return base64.b64encode(saved).decode() if changed else ""

    def load(self, saved: str, from_cpu: bool = False) -> None:
        if not saved:
            return
        slots = self._slots()
        owners = dict(self.reached.values())
        for name, value in load_plain(base64.b64decode(saved), self.device, from_cpu).items():
            path, _, key = name.rpartition(".")
            if name not in slots:  # it did not exist at first
                slots[name] = owners[path] if path in owners else self.model.get_submodule(path), key
            _assign(*slots[name], value)


def dump_plain(value: object) -> bytes:
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def load_plain(saved: bytes, device: torch.device, from_cpu: bool) -> Any:
    """It runs no code. Tensors go to `device`, except those kept on the CPU beside a model on an accelerator."""

    def placed(storage: Any, was_on: str) -> Any:
        return storage if was_on == "cpu" and not from_cpu else default_restore_location(storage, str(device))

    return torch.load(io.BytesIO(saved), placed, weights_only=True)


def _slots(name: str, owner: Any, seen: Reached) -> Iterator[tuple[str, Slot]]:
    """All that can be reached from `owner` through the user's own objects, classes, functions and modules."""
    if id(owner) in seen:
        return
    seen[id(owner)] = name, owner
    inner, places = _holdings(owner)
    for label, (holder, key) in places.items():
        value = getattr(holder, key, None)
        value = getattr(value, "__func__", value)
        if _is_users_own(value):
            inner[label] = value
        elif not isinstance(value, nn.Parameter | type | ModuleType) and not inspect.isroutine(value):
            yield f"{name}.{label}", (holder, key)
    for label, value in inner.items():
        yield from _slots(f"{name}.{label}", value, seen)


def _holdings(owner: Any) -> tuple[dict[str, Any], dict[str, Slot]]:
    """The objects that it leads to, and the places in which it keeps values."""
    if isinstance(owner, FunctionType):
        code, scope = owner.__code__, _Globals(owner.__globals__)
        cells = {name: (cell, "cell_contents") for name, cell in zip(code.co_freevars, owner.__closure__ or ())}
        return {}, {name: (scope, name) for name in code.co_names if name in vars(scope)} | cells
    keys = [key for key in vars(owner) if key not in NOT_STATE and not key.startswith("__")]
    inner: dict[str, Any] = {}
    if isinstance(owner, nn.Module):
        keys += sorted(owner._non_persistent_buffers_set)
        inner |= dict(owner.named_children())
    if isinstance(owner, type):
        inner |= {key: value for key, value in vars(owner).items() if _is_users_own(value) and callable(value)}
    else:
        inner |= {cls.__name__: cls for cls in type(owner).__mro__ if _is_users_own(cls)}
    return inner, {key: (owner, key) for key in keys}


class _Globals:
    def __init__(self, scope: dict[str, Any]) -> None:
        self.__dict__ = scope


def _is_users_own(value: object) -> bool:
    if isinstance(value, FunctionType):
        return is_users(value.__code__.co_filename) or value.__code__.co_filename in IMPORTER.places.values()
    if isinstance(value, ModuleType):
        return value in IMPORTER.served.values()
    if isinstance(value, type):
        methods = [member for member in vars(value).values() if isinstance(member, FunctionType)]
        return value.__module__ in (*IMPORTER.served, "__main__") or any(map(_is_users_own, methods))
    return isinstance(value, SimpleNamespace) or (hasattr(value, "__dict__") and _is_users_own(type(value)))


def is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, set, dict):
        return all(map(is_plain, value.items() if isinstance(value, dict) else value))
    return value is None or type(value) in (bool, int, float, str, bytes, Tensor, torch.Size, torch.device, torch.dtype)


class _ContentPickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, elsewhere: Container[int]) -> None:
        super().__init__(file)
        self.elsewhere = elsewhere

    def persistent_id(self, value: Any) -> object:
        if isinstance(value, nn.Parameter | nn.Module | ModuleType | type) or id(value) in self.elsewhere:
            return id(value)
        if isinstance(value, Tensor):  # part of a pass's graph is of no use to the next pass
            return "transient" if value.grad_fn else value.cpu().flatten().contiguous().view(torch.uint8).numpy()
        return None


def _content(value: object, elsewhere: Container[int]) -> object:
    """Equal for as long as the value has not changed."""
    if isinstance(value, Tensor) and value.grad_fn:
        return None
    try:
        _ContentPickler(file := io.BytesIO(), elsewhere).dump(value)
    except (pickle.PicklingError, TypeError, RuntimeError):  # a lock or a file is no state, but a generator is
        return object() if inspect.isgenerator(value) else None
    return file.getvalue()


def _assign(owner: object, key: str, value: object) -> None:
    """Assigns in place where that is possible, since something else may refer to the old value."""
    old = getattr(owner, key, None)
    if isinstance(old, list) and isinstance(value, list):
        old[:] = value
    elif isinstance(old, dict) and isinstance(value, dict):
        old.clear()
        old.update(value)
    else:
        setattr(owner, key, value)
