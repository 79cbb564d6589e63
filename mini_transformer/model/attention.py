"""Causal self-attention, with rotary positions and QK-norm if the architecture has them."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mini_transformer.model.norm import RMSNorm
from mini_transformer.model.shape import BUILDING

ROTARY_BASE = 10_000.0
FASTEST_ROWS = 32  # a CPU spends as long on a smaller product, or on a shorter row of a softmax
Rotate = Callable[[Tensor], Tensor]


def rotary_speeds(head_dim: int, device: torch.device) -> Tensor:
    """The angle by which each pair of units turns from one position to the next."""
    return ROTARY_BASE ** (-torch.arange(0, head_dim, 2, device=device) / head_dim)


def rotary_table(length: int, head_dim: int, device: torch.device) -> Tensor:
    """Cosines and signed sines, (2, T, head_dim). Unit i turns with unit i + head_dim / 2, as in Llama."""
    angle = torch.arange(length, device=device)[:, None] * rotary_speeds(head_dim, device)
    cos, sin = angle.cos(), angle.sin()
    return torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)])


def rotate(x: Tensor, table: Tensor | None) -> Tensor:
    """Gives (B, heads, T, any even width) its positions. There is no table if they are learned."""
    if table is None:
        return x
    if (width := x.shape[-1]) != table.shape[-1]:  # in a user's attention, which always starts at position 0
        if width % 2:
            raise ValueError(f"`rotate` turns pairs of units, so it needs an even width, and not {width}")
        table = rotary_table(table.shape[1], width, x.device)
    x, (cos, sin) = x.transpose(1, 2), table[:, :, None]  # as it lies in memory
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin).transpose(1, 2)


def attend_by_products(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
    """The same as the fused kernel, which on a CPU is slow in 16 bits. Very short sequences share a product."""
    shape, length = q.shape, q.shape[-2]
    rows = length * math.gcd(max(FASTEST_ROWS // length, 1), shape[0] * shape[1])
    q, k, v = (part.reshape(-1, rows, shape[-1]) for part in (q, k, v))
    future = torch.full((rows, rows), -torch.inf, dtype=q.dtype, device=q.device).triu(1)
    for start in range(length, rows, length):  # hide the sequences before
        future[start:, :start] = -torch.inf
    scores = torch.baddbmm(future, q, k.mT, alpha=shape[-1] ** -0.5)
    return torch.bmm(F.dropout(scores.softmax(-1), dropout), v).view(shape)


class Attention(nn.Module):
    past: list[Tensor] | None = None  # while text is generated, the keys and values so far

    def __init__(self, d_model: int, n_heads: int) -> None:
        super().__init__()
        shape = BUILDING.get()
        self.n_heads, self.dropout = n_heads, shape.dropout
        # Three matrices and not one, because Muon would update a single matrix differently.
        self.query = nn.Linear(d_model, d_model, shape.bias)
        self.key = nn.Linear(d_model, d_model, shape.bias)
        self.value = nn.Linear(d_model, d_model, shape.bias)
        self.out = nn.Linear(d_model, d_model, shape.bias)
        norm = RMSNorm if shape.qk_norm else nn.Identity
        self.query_norm, self.key_norm = norm(d_model // n_heads), norm(d_model // n_heads)

    def forward(self, x: Tensor, rotate: Rotate | None) -> Tensor:
        return self.out(self.heads(x, rotate))

    def heads(self, x: Tensor, rotate: Rotate | None) -> Tensor:
        """What the heads have gathered, side by side: (B, T, D)."""
        q, k, v = self._project(x)  # each (B, T, heads, head_dim)
        q, k, v = (part.transpose(1, 2) for part in (self.query_norm(q), self.key_norm(k), v))
        if rotate is not None:
            q, k = rotate(q), rotate(k)
        q, k, dropout = q.type_as(v), k.type_as(v), self.dropout if self.training else 0.0
        if self.past:  # x is one new position, which sees them all
            k, v = self.past = [torch.cat(pair, 2) for pair in zip(self.past, (k, v))]
            return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        if self.past is not None:
            self.past = [k, v]
        if x.device.type == "cpu" and v.dtype != torch.float32:
            mixed = attend_by_products(q, k, v, dropout)
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
        return mixed.transpose(1, 2).flatten(2)

    def _project(self, x: Tensor) -> tuple[Tensor, ...]:
        """Training takes one product for all three layers, unless one of them has been replaced or has a hook."""
        layers = self.query, self.key, self.value
        if not (self.training and all(map(_is_plain_linear, layers))):
            return tuple(layer(x).unflatten(-1, (self.n_heads, -1)) for layer in layers)
        weight = torch.cat([layer.weight for layer in layers])
        bias = None if self.query.bias is None else torch.cat([layer.bias for layer in layers])
        return F.linear(x, weight, bias).unflatten(-1, (3, self.n_heads, -1)).unbind(2)


def _is_plain_linear(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear and not (layer._forward_hooks or layer._forward_pre_hooks)
