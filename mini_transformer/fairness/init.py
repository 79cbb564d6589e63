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
from mini_transformer.fairness.widths import PartSpec
from mini_transformer.model.caller import has_own_init
from mini_transformer.variants.registry import kind_and_name
from mini_transformer.variants.seeding import seeded


class Part(NamedTuple):
    path: str  # its name in the model, such as blocks.0.ffn
    module: nn.Module
    spec: PartSpec

    @property
    def is_ffn(self) -> bool:
        return kind_and_name(self.spec.name)[0] == "ffn"


class _FillEmptyWithNaN(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = func(*args, **(kwargs or {}))
        if "empty" in func.overloadpacket.__name__ and made.is_floating_point():
            made.fill_(math.nan)
        return made


def build_part(spec: PartSpec, path: str, seed: int) -> nn.Module:
    """What a user's variant draws itself is seeded, and what it leaves uninitialised is NaN."""
    with seeded(seed, path):
        if spec.site.all_built_in:
            return spec.build()
        with _FillEmptyWithNaN():
            return spec.build()


@torch.no_grad()
def initialise(model: nn.Module, roles: dict[str, Role], parts: list[Part], seed: int, init: str | None) -> None:
    """The standard draw, then each part's `reset_parameters`. `init` is `ffn.init`.

    With `own`, an FFN's tensor is drawn only if its constructor left it empty. A norm or an attention always keeps
    the values that are no plain draw.
    """
    label = parts[0].spec.site.config.label
    parts = list({part.module: part for part in reversed(parts)}.values())  # a shared one once, under its first name
    designed, kept = set[str](), set[str]()
    for part in parts:
        if not part.is_ffn:
            kept |= _own_values(part, seed)[0]
        elif init == "own":
            kept |= {name for name, weight in part.module.named_parameters(part.path) if not weight.isnan().any()}
        elif not part.spec.site.all_built_in:
            chosen, fixed = _own_values(part, seed)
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

    for part in parts:
        if has_own_init(part.module):
            with seeded(seed, f"{part.path}.reset_parameters"):
                part.module.reset_parameters()  # type: ignore[operator]
        _require_initialised(part)
    if lost := inner_names(name for name, drawn in replaced.items() if torch.equal(drawn, weights[name])):
        raise InitNotChosen(
            f"The constructor of ffn={label} gives {lost} values that may be part of its "
            "design, since they are no plain random draw. Set ffn.init=own to keep them, or ffn.init=standard to "
            "redraw them."
        )


def _own_values(part: Part, seed: int) -> tuple[set[str], set[str]]:
    """The tensors that are no plain random draw; and those, a Linear's bias apart, that have fixed values."""
    twin = build_part(part.spec, part.path, seed + 1)
    linear_biases = {id(layer.bias) for layer in twin.modules() if isinstance(layer, nn.Linear)}
    designed, fixed = set(), set()
    for (name, weight), other in zip(part.module.named_parameters(part.path), twin.parameters()):
        if weight.numel() and not weight.isnan().all() and not is_plain_draw(weight, other):
            designed.add(name)
        if torch.equal(weight, other) and id(other) not in linear_biases:
            fixed.add(name)
    return designed, fixed


def _require_initialised(part: Part) -> None:
    for name, tensor in [*part.module.named_parameters(), *part.module.named_buffers()]:
        if tensor.isnan().any():
            raise VariantError(
                f"{part.spec.title} leaves {name} uninitialised, and it is not a matrix, a table or a bias that "
                "the standard draw could fill. Give it values in __init__ or in reset_parameters."
            )


def inner_names(names: Iterable[str]) -> str:
    """Each once: an FFN's tensors by their names within it, and others by their names within the block."""
    inner = (re.sub(r"^blocks\.\d+\.(first\.)?(ffn\.)?", "", name) for name in names)
    return ", ".join(dict.fromkeys(re.sub(r"experts\.\d+", "experts.*", name) for name in inner))
