"""Each weight is drawn from (seed, its name), so every variant starts from the same embeddings and attention."""

import math
import re
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from mini_transformer.config.schema import derive_seed
from mini_transformer.errors import VariantError
from mini_transformer.model.registry import is_built_in
from mini_transformer.model.seeding import seeded
from mini_transformer.model.spec import BlockSpec


class _MarkUninitialised(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = func(*args, **(kwargs or {}))
        return made.fill_(math.nan) if "empty" in func.overloadpacket.__name__ and made.is_floating_point() else made


def build_ffn(spec: BlockSpec, seed: int) -> nn.Module:
    """What the variant draws itself is seeded, and what it leaves uninitialised is NaN."""
    built_in = all(map(is_built_in, spec.site.classes))
    with seeded(seed, f"blocks.{spec.site.layer}.ffn"), nullcontext() if built_in else _MarkUninitialised():
        return spec.build()


def has_own_init(ffn: nn.Module) -> bool:
    """torch's layers have a `reset_parameters` too, which a variant may merely inherit."""
    return not getattr(getattr(ffn, "reset_parameters", None), "__module__", "torch.").startswith("torch.")


def _set_on_purpose(ffn: nn.Module, spec: BlockSpec, seed: int) -> set[int]:
    """The tensors that `__init__` gave values that are neither random nor missing."""
    if all(map(is_built_in, spec.site.classes)):
        return set()
    pairs = zip(ffn.parameters(), build_ffn(spec, seed + 1).parameters())
    return {id(weight) for weight, twin in pairs if torch.equal(weight, twin)}


@torch.no_grad()
def initialise(model: Any, seed: int) -> list[str]:
    """The standard draw, then each variant's own `reset_parameters`. Returns what the user should know of it."""
    ffns = {block.ffn: spec for block, spec in reversed(list(zip(model.blocks, model.specs)))}  # a shared one once
    on_purpose = {known for ffn, spec in ffns.items() for known in _set_on_purpose(ffn, spec, seed)}
    on_purpose -= {id(layer.bias) for layer in model.modules() if isinstance(layer, nn.Linear)}
    redrawn = {}
    for name, weight in model.named_parameters():
        role = model.roles[name]
        if role.std == 0 and id(weight) not in on_purpose:
            weight.zero_()
        elif role.std:
            generator = torch.Generator().manual_seed(derive_seed(seed, name))
            weight.data = (torch.randn(weight.shape, generator=generator, device="cpu") * role.std).to(weight)
            if id(weight) in on_purpose:
                redrawn[name] = weight.clone()
    for ffn, spec in ffns.items():
        if has_own_init(ffn):
            with seeded(seed, f"blocks.{spec.site.layer}.ffn.reset_parameters"):
                ffn.reset_parameters()
        for name, tensor in [*ffn.named_parameters(), *ffn.named_buffers()]:
            if tensor.isnan().any():
                raise VariantError(
                    f"ffn={spec.ffn} leaves {name} uninitialised, and it is not a matrix, a table or a bias that "
                    "the standard draw could fill. Give it values in __init__ or in reset_parameters."
                )
    weights = dict(model.named_parameters())
    lost = inner_names(name for name, drawn in redrawn.items() if torch.equal(drawn, weights[name]))
    return (
        [f"The values that __init__ gave {lost} were redrawn. To keep them, set them in reset_parameters."]
        if lost
        else []
    )


def inner_names(names: Iterable[str]) -> str:
    """FFN tensors by their names within the variant, each once."""
    return ", ".join(dict.fromkeys(re.sub(r"experts\.\d+", "experts.*", name.partition(".ffn.")[2]) for name in names))
