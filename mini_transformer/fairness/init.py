"""Each weight is drawn from (seed, its name), so every variant starts from the same embeddings and attention."""

import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from mini_transformer.config.schema import derive_seed
from mini_transformer.errors import VariantError
from mini_transformer.fairness.roles import Role
from mini_transformer.fairness.widths import BlockSpec
from mini_transformer.model.caller import has_own_init
from mini_transformer.variants.seeding import seeded


class BuiltFFN(NamedTuple):
    path: str  # its name in the model, such as blocks.0.ffn
    module: nn.Module
    spec: BlockSpec


class _FillEmptyWithNaN(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = func(*args, **(kwargs or {}))
        if "empty" in func.overloadpacket.__name__ and made.is_floating_point():
            made.fill_(math.nan)
        return made


def build_ffn(spec: BlockSpec, path: str, seed: int) -> nn.Module:
    """What a user's variant draws itself is seeded, and what it leaves uninitialised is NaN."""
    with seeded(seed, path):
        if spec.site.all_built_in:
            return spec.build()
        with _FillEmptyWithNaN():
            return spec.build()


@torch.no_grad()
def initialise(model: nn.Module, roles: dict[str, Role], ffns: list[BuiltFFN], seed: int) -> list[str]:
    """The standard draw, then each variant's own `reset_parameters`. Returns warnings for the user."""
    ffns = list({ffn.module: ffn for ffn in reversed(ffns)}.values())  # a shared one once, under its first name
    on_purpose = {id(weight) for ffn in ffns for weight in _set_on_purpose(ffn, seed)}
    on_purpose -= {id(layer.bias) for layer in model.modules() if isinstance(layer, nn.Linear)}

    redrawn = {}
    for name, weight in model.named_parameters():
        std = roles[name].std
        if std == 0 and id(weight) not in on_purpose:
            weight.zero_()
        elif std:
            generator = torch.Generator().manual_seed(derive_seed(seed, name))
            weight.data = (torch.randn(weight.shape, generator=generator, device="cpu") * std).to(weight)
            if id(weight) in on_purpose:
                redrawn[name] = weight.clone()

    for ffn in ffns:
        if has_own_init(ffn.module):
            with seeded(seed, f"{ffn.path}.reset_parameters"):
                ffn.module.reset_parameters()  # type: ignore[operator]
        _require_initialised(ffn)

    weights = dict(model.named_parameters())
    lost = inner_names(name for name, drawn in redrawn.items() if torch.equal(drawn, weights[name]))
    if lost:
        return [f"The values that __init__ gave {lost} were redrawn. To keep them, set them in reset_parameters."]
    return []


def _set_on_purpose(ffn: BuiltFFN, seed: int) -> list[Tensor]:
    """The tensors to which `__init__` gives the same values under another seed."""
    if ffn.spec.site.all_built_in:
        return []
    twin = build_ffn(ffn.spec, ffn.path, seed + 1)
    return [weight for weight, other in zip(ffn.module.parameters(), twin.parameters()) if torch.equal(weight, other)]


def _require_initialised(ffn: BuiltFFN) -> None:
    for name, tensor in [*ffn.module.named_parameters(), *ffn.module.named_buffers()]:
        if tensor.isnan().any():
            raise VariantError(
                f"ffn={ffn.spec.ffn} leaves {name} uninitialised, and it is not a matrix, a table or a bias that "
                "the standard draw could fill. Give it values in __init__ or in reset_parameters."
            )


def inner_names(names: Iterable[str]) -> str:
    """FFN tensors by their names within the variant, each once."""
    return ", ".join(dict.fromkeys(re.sub(r"experts\.\d+", "experts.*", name.partition(".ffn.")[2]) for name in names))
