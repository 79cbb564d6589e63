"""Each weight is drawn from (seed, its name), so every variant starts from the same embeddings and attention."""

import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from mini_transformer.config.schema import derive_seed
from mini_transformer.errors import InitNotChosen, VariantError
from mini_transformer.fairness.draws import is_plain_draw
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
def initialise(model: nn.Module, roles: dict[str, Role], ffns: list[BuiltFFN], seed: int, init: str | None) -> None:
    """The standard draw, then each variant's `reset_parameters`. `init` is `ffn.init`.

    With `own`, an FFN's tensor is drawn only if its constructor left it empty.
    """
    ffns = list({ffn.module: ffn for ffn in reversed(ffns)}.values())  # a shared one once, under its first name
    designed, kept = set[str](), set[str]()
    for ffn in ffns:
        if init == "own":
            kept |= {name for name, weight in ffn.module.named_parameters(ffn.path) if not weight.isnan().any()}
        elif not ffn.spec.site.all_built_in:
            chosen, fixed = _own_values(ffn, seed)
            designed |= chosen
            kept |= {name for name in fixed if roles[name].std == 0}

    weights, replaced = dict(model.named_parameters()), {}
    for name, weight in weights.items():
        std = roles[name].std
        if std is None or name in kept:
            continue
        drawn = torch.zeros_like(weight)
        if std:
            generator = torch.Generator().manual_seed(derive_seed(seed, name))
            drawn = (torch.randn(weight.shape, generator=generator, device="cpu") * std).to(weight)
        if init is None and name in designed and not torch.equal(drawn, weight):
            replaced[name] = drawn.clone()
        weight.data = drawn

    for ffn in ffns:
        if has_own_init(ffn.module):
            with seeded(seed, f"{ffn.path}.reset_parameters"):
                ffn.module.reset_parameters()  # type: ignore[operator]
        _require_initialised(ffn)
    if lost := inner_names(name for name, drawn in replaced.items() if torch.equal(drawn, weights[name])):
        raise InitNotChosen(
            f"The constructor of ffn={ffns[0].spec.site.config.label} gives {lost} values that may be part of its "
            "design, since they are no plain random draw. Set ffn.init=own to keep them, or ffn.init=standard to "
            "redraw them."
        )


def _own_values(ffn: BuiltFFN, seed: int) -> tuple[set[str], set[str]]:
    """The tensors that are no plain random draw; and those, a Linear's bias apart, that have fixed values."""
    twin = build_ffn(ffn.spec, ffn.path, seed + 1)
    linear_biases = {id(layer.bias) for layer in twin.modules() if isinstance(layer, nn.Linear)}
    designed, fixed = set(), set()
    for (name, weight), other in zip(ffn.module.named_parameters(ffn.path), twin.parameters()):
        if weight.numel() and not weight.isnan().all() and not is_plain_draw(weight, other):
            designed.add(name)
        if torch.equal(weight, other) and id(other) not in linear_biases:
            fixed.add(name)
    return designed, fixed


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
