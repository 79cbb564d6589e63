"""The FFNs of the public tables that are not built in. public_ffns.yaml compares them with those that are."""

import torch
import torch.nn.functional as F
from torch import nn

from mini_transformer import GatedFFN, PlainFFN, register_ffn


@register_ffn("square")
class Square(PlainFFN):
    def activation(self, z):
        return z * z


@register_ffn("signed_square")
class SignedSquare(PlainFFN):
    def activation(self, z):
        return z * z.abs()


@register_ffn("leaky_relu2")
class SquaredLeakyReLU(PlainFFN):
    def activation(self, z):
        return F.leaky_relu(z, 0.5).square()


@register_ffn("mish")
class Mish(PlainFFN):
    def activation(self, z):
        return F.mish(z)


@register_ffn("golu")
class GoLU(PlainFFN):
    def activation(self, z):
        # The gate is already 0 at -10. Far below that, exp(-z) overflows and the gradient is NaN.
        return z * torch.exp(-torch.exp(-z.clamp(min=-10)))


def low_rank(inputs, rank, outputs, bias):
    return nn.Sequential(nn.Linear(inputs, rank, bias=False), nn.Linear(rank, outputs, bias=bias))


@register_ffn("thin_gate")
class ThinGate(GatedFFN):
    """SwiGLU whose gate has rank d_model / 4."""

    def __init__(self, d_model, hidden, bias):
        super().__init__(d_model, hidden, bias)
        self.gate = low_rank(d_model, d_model // 4, hidden, bias)

    def activation(self, g):
        return F.silu(g)


@register_ffn("thin_down")
class ThinDown(GatedFFN):
    """SwiGLU whose output matrix has rank d_model / 4."""

    def __init__(self, d_model, hidden, bias):
        super().__init__(d_model, hidden, bias)
        self.down = low_rank(hidden, d_model // 4, d_model, bias)

    def activation(self, g):
        return F.silu(g)
