"""`arch.init=local`: the first layer's heads start on the tokens just before. The architecture is unchanged.

A tiny model spends much of its run learning to fetch those tokens, at a pace that is mostly luck, and until then its
FFN has little to do. A large model learns it in its first steps.

A head narrower than 16 also attends to the tokens about six positions further back. This start, and the size of
study=quick, were chosen by GELU's loss, by the spread among placebos for each second of training, and by the gap to
`linear`, and not by any ranking of FFNs.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from mini_transformer.config.schema import derive_seed
from mini_transformer.model.attention import Attention, rotary_speeds
from mini_transformer.model.gpt import Transformer

COMMON_SHARE = 0.25  # of the embeddings' variance, along a direction that all tokens have in common
AIM = 2.0  # the RMS that this direction gives the queries and the keys. Their random part has 0.7.
QK_GAIN = 1.5  # so that QK-norm leaves most of that


def can_start_local(attention: object) -> bool:
    layers = [getattr(attention, name, None) for name in ("query", "key", "value")]
    is_square = (isinstance(layer, nn.Linear) and layer.in_features == layer.out_features for layer in layers)
    return isinstance(attention, Attention) and all(is_square)


@torch.no_grad()
def start_local(model: Transformer, seed: int) -> None:
    """After the `fan_in` draw. The common direction is random, so no channel is special."""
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
