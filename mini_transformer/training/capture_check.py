"""Whether a model's parts do the same work in every step, as a captured graph and a compiler assume."""

import io
import random
from copy import deepcopy
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from mini_transformer.fairness.build import GPT
from mini_transformer.isolation import TORCHS_OWN, DispatchMode, state_restored
from mini_transformer.model.caller import Caller, after_step_methods
from mini_transformer.plugins.imports import IMPORTER

READS_VALUES = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
KEEPS_STATE = "keeps state in Python, such as a counter"
NOT_STATE = TORCHS_OWN | {"_abc_impl"}
DRAWS = torch.rand, torch.randn, torch.randint, torch.randperm  # on the CPU, unless they are given a device


@dataclass
class CaptureCheck:
    blocker: str | None = None  # why one step's work may differ from the next's
    random: bool = False  # whether an FFN draws random numbers


class _Recorder(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[str] = []
        self.reads_values = False
        self.draws_on: set[str] = set()  # the kinds of device

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        name, tensors = func.overloadpacket.__name__, [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        if name in ("index", "index_put", "index_put_"):
            self.reads_values |= any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            self.reads_values |= any(tag in func.tags for tag in READS_VALUES)
        constants = tensors[0].tolist() if name == "lift_fresh" else None  # a tensor made from Python numbers
        self.calls.append(repr((func, tree_map_only(Tensor, lambda tensor: tensor.shape, (args, kwargs)), constants)))
        output = func(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags:
            self.draws_on.add(tree_leaves(output)[0].device.type)
        return output


class _Host(TorchFunctionMode):
    """Uses of the host that `_Recorder` would not see, or not on a CPU."""

    reads = draws = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.reads |= func in (Tensor.tolist, Tensor.numpy, Tensor.cpu)
        self.draws |= func in DRAWS and (kwargs or {}).get("device") is None
        return func(*args, **(kwargs or {}))


class _StatePickler(cloudpickle.Pickler):
    """Takes Python's objects by value, however deep they lie, and tensors and modules by identity."""

    def __init__(self, file: io.BytesIO, ffn: nn.Module) -> None:
        super().__init__(file)
        self.on_device = {id(tensor) for tensor in (*ffn.parameters(), *ffn.buffers())}  # a graph updates these too

    def persistent_id(self, value: Any) -> object:
        if isinstance(value, Tensor):
            return id(value), id(value) in self.on_device or value._version
        if isinstance(value, nn.Module | ModuleType | type):
            return id(value)
        return None


def _python_state(ffn: nn.Module) -> object:
    """All that the FFN's code can remember from one step to the next, apart from its parameters and buffers."""
    files = list(IMPORTER.served.values())
    classes = [value for file in files for value in vars(file).values() if isinstance(value, type)]
    owners = [*ffn.modules(), type(ffn), *files, *(cls for cls in classes if cls.__module__ in IMPORTER.served)]
    held = [value for owner in owners for key, value in vars(owner).items() if key[:2] != "__" and key not in NOT_STATE]
    state = io.BytesIO()
    try:
        _StatePickler(state, ffn).dump([held, random.getstate(), np.random.get_state()])
    except Exception:  # such as a generator, which may well be a schedule
        return object()
    return state.getvalue()


def _one_pass(ffn: nn.Module, x: Tensor, tokens: Tensor) -> None:
    output, _ = Caller(ffn)(ffn, x.clone(), tokens)
    if output.requires_grad:
        torch.autograd.grad(output.sum(), x, allow_unused=True)
    with torch.no_grad():
        for after_step in after_step_methods(ffn):
            after_step()


def check_capture(model: GPT) -> CaptureCheck:
    """Watches each FFN for two passes, after one in which it may fill a cache."""
    shape, device, check = model.config.model, model.tokens.weight.device, CaptureCheck()
    x = torch.ones(2, shape.context, shape.d_model, device=device, requires_grad=True)
    tokens = torch.zeros(x.shape[:2], dtype=torch.long, device=device)
    for _, ffn, spec in model.parts:
        try:
            copy = deepcopy(ffn)  # so that the passes do not advance a schedule, wherever the FFN keeps it
        except Exception:
            return CaptureCheck(f"{spec.title} cannot be copied, so it may keep state in Python")
        passes = []
        with state_restored(ffn):  # a closure in the copy still refers to it
            for _ in range(3):
                with _Recorder() as seen, _Host() as host:
                    _one_pass(copy, x, tokens)
                passes.append((seen.calls, _python_state(copy), _python_state(ffn)))
        check.random |= bool(seen.draws_on)
        if seen.reads_values or host.reads:
            check.blocker = f"{spec.title} branches on its tensors' values"
        elif host.draws or seen.draws_on - {device.type}:
            check.blocker = f"{spec.title} draws random numbers on the CPU. Give its draws device=x.device"
        elif passes[1] != passes[2]:
            check.blocker = f"{spec.title} {KEEPS_STATE}"
    return check
