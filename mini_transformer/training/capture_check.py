"""Whether a model's FFNs do the same work in every step, as a captured graph and a compiler assume."""

import pickle
import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from mini_transformer.fairness.build import GPT
from mini_transformer.model.caller import FFNCaller, after_step_methods
from mini_transformer.state import state_restored
from mini_transformer.variants.imports import IMPORTER

READS_VALUES = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
DRAWS = torch.rand, torch.randn, torch.randint, torch.randperm  # on the CPU, unless they are given a device


@dataclass
class CaptureCheck:
    blocker: str | None = None  # why one step's work may differ from the next's
    random: bool = False  # whether an FFN draws random numbers


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[str] = []
        self.reads_values = False
        self.draws_on: set[str] = set()  # the kinds of device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, tensors = func.overloadpacket.__name__, [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        if name in ("index", "index_put", "index_put_"):
            self.reads_values |= any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            self.reads_values |= any(tag in func.tags for tag in READS_VALUES)
        constants = tensors[0].tolist() if name == "lift_fresh" else None  # a tensor made from Python numbers
        self.calls.append(repr((func, tree_map_only(Tensor, lambda tensor: tensor.shape, (args, kwargs)), constants)))
        output = func(*args, **(kwargs or {}))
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


def _python_state(ffn: nn.Module) -> object:
    def mark(value: object) -> object:
        if isinstance(value, dict):
            return [(key, mark(inner)) for key, inner in value.items()]
        if isinstance(value, list | tuple):
            return [mark(inner) for inner in value]
        return repr(value) if isinstance(value, int | float | str) else id(value)

    scopes = [*map(vars, ffn.modules()), *map(vars, IMPORTER.served.values()), vars(type(ffn))]
    own = [{key: value for key, value in scope.items() if not key.startswith("__")} for scope in scopes]
    return mark(own), random.getstate(), pickle.dumps(np.random.get_state())


@torch.no_grad()
def check_capture(model: GPT) -> CaptureCheck:
    """Watches each FFN for two passes, after one in which it may fill a cache."""
    shape, device, check = model.config.model, model.tokens.weight.device, CaptureCheck()
    x = torch.ones(2, shape.context, shape.d_model, device=device)
    tokens = torch.zeros(x.shape[:2], dtype=torch.long, device=device)
    for _, ffn, spec in model.ffns:
        passes, call = [], FFNCaller(ffn)
        with state_restored(ffn):
            for _ in range(3):
                with _Recorder() as seen, _Host() as host:
                    call(ffn, x.clone(), tokens)
                    for after_step in after_step_methods(ffn):
                        after_step()
                passes.append((seen.calls, _python_state(ffn)))
        check.random |= bool(seen.draws_on)
        if seen.reads_values or host.reads:
            check.blocker = f"ffn={spec.ffn} branches on its tensors' values"
        elif host.draws or seen.draws_on - {device.type}:
            check.blocker = f"ffn={spec.ffn} draws random numbers on the CPU. Give its draws device=x.device"
        elif passes[1] != passes[2]:
            check.blocker = f"ffn={spec.ffn} keeps state in Python, such as a counter"
    return check
