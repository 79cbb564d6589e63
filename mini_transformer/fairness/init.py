"""Each weight is drawn from (seed, its name), so every variant starts from the same embeddings and attention."""

import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from mini_transformer.config.schema import derive_seed
from mini_transformer.errors import InitNotChosen, VariantError
from mini_transformer.fairness.roles import Role
from mini_transformer.fairness.widths import PartSpec
from mini_transformer.isolation import DispatchMode, seeded
from mini_transformer.model.attention import Attention, rotary_speeds
from mini_transformer.model.caller import has_own_init
from mini_transformer.model.gpt import Transformer
from mini_transformer.plugins.registry import kind_and_name

CHANCE = 6  # standard deviations, past which a figure is not put down to chance
ROWS = 256  # of a matrix, which are enough to show its structure
COMMON_SHARE = 0.25  # of the embeddings' variance, along a direction that all tokens have in common
AIM = 2.0  # the RMS that this direction gives the queries and the keys. Their random part has 0.7.
QK_GAIN = 1.5  # so that QK-norm leaves most of that


class Part(NamedTuple):
    path: str  # its name in the model, such as blocks.0.ffn
    module: nn.Module
    spec: PartSpec


class _FillEmptyWithNaN(DispatchMode):
    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        made = func(*args, **kwargs)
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
        if kind_and_name(part.spec.name)[0] != "ffn":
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
    """Lists each tensor once: an FFN's by their names within it, and others by their names within the block."""
    inner = (re.sub(r"^blocks\.\d+\.(first\.)?(ffn\.)?", "", name) for name in names)
    return ", ".join(dict.fromkeys(re.sub(r"experts\.\d+", "experts.*", name) for name in inner))


def is_plain_draw(first: Tensor, second: Tensor) -> bool:
    """They are one tensor, as built from two seeds."""
    if first.shape != second.shape:
        return True
    first, second = first.double().squeeze(), second.double().squeeze()
    shared = (first * second).sum() / (first.norm() * second.norm())  # high for a constant, or identity plus noise
    if torch.equal(first, second) or not abs(shared) < CHANCE / math.sqrt(first.numel()):
        return False
    if (first == 0).double().mean() > 0.1:
        return False
    return first.ndim < 2 or _has_independent_rows(first.reshape(-1, *first.shape[-2:])[0])


def _has_independent_rows(matrix: Tensor) -> bool:
    """Independent rows of n values have a mean squared cosine of 1 / n. Orthogonal ones have 0, and a low rank more."""
    rows = (matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T)[:ROWS]
    unit, pairs = torch.nn.functional.normalize(rows, dim=1, eps=1e-300), math.comb(len(rows), 2)
    if pairs < 6:  # too few to tell
        return True
    overlap = float((unit @ unit.T).triu(1).square().sum()) * rows.shape[1] / pairs
    return 1e-3 < overlap < 1.25 + 2 * CHANCE / math.sqrt(pairs)


def can_start_local(attention: object) -> bool:
    layers = [getattr(attention, name, None) for name in ("query", "key", "value")]
    is_square = (isinstance(layer, nn.Linear) and layer.in_features == layer.out_features for layer in layers)
    return isinstance(attention, Attention) and all(is_square)


@torch.no_grad()
def start_local(model: Transformer, seed: int) -> None:
    """`arch.init=local`: after the `fan_in` draw, aims the first layer's heads at the tokens just before.

    It gives all embeddings a common direction, which is random, so that no channel is special. A head narrower than 16
    also attends about six positions further back. This start, and the size of study=quick, were chosen by GELU's loss,
    by the spread among placebos for each second of training, and by the gap to `linear`, not by any ranking of FFNs.
    """
    shape, tokens, attention = model.shape, model.tokens.weight, model.blocks[0].attention
    assert isinstance(attention, Attention)
    generator = torch.Generator().manual_seed(derive_seed(seed, "common direction"))
    common = normalize(torch.randn(shape.d_model, generator=generator, device="cpu"), dim=0).to(tokens)
    length = math.sqrt(COMMON_SHARE * shape.d_model)  # of that part of a token whose RMS is 1
    tokens.copy_(math.sqrt(1 - COMMON_SHARE) * _without(tokens, common) + tokens.std() * length * common)

    # Every token gets the same key. Head h's query is turned back so that it meets that key h positions before.
    speed = rotary_speeds(shape.head_dim, tokens.device)
    size = AIM * math.sqrt(shape.head_dim) * normalize(speed.sqrt(), dim=0)  # slow units cannot tell neighbours apart
    angle = torch.arange(1, shape.n_heads + 1, device=tokens.device)[:, None] * speed
    query = torch.cat([size * angle.cos(), -size * angle.sin()], -1).flatten()
    key = torch.cat([size, torch.zeros_like(size)]).repeat(shape.n_heads)
    attention.query.weight.add_(torch.outer(query, common / length))
    attention.key.weight.add_(torch.outer(key, common / length))
    for gain in [*attention.query_norm.parameters(), *attention.key_norm.parameters()]:
        gain.mul_(QK_GAIN)
    attention.value.weight.copy_(_without(attention.value.weight, common))  # it says nothing about a token


def _without(rows: Tensor, direction: Tensor) -> Tensor:
    return rows - torch.outer(rows @ direction, direction)
