"""The norms. RMSNorm has a shorter path for the CPU, where torch builds it from a dozen separate passes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

EPS = 1e-5


def layer_norm(width: int, bias: bool) -> nn.Module:
    return nn.LayerNorm(width, EPS, bias=bias)


class _CpuRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(EPS).rsqrt_()
        unit = x * scale
        ctx.save_for_backward(unit, scale, weight)
        return unit * weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        unit, scale, weight = ctx.saved_tensors
        product = (grad * unit).flatten(0, -2)
        along = torch.mv(product, weight).view_as(scale)
        return (grad * weight).addcmul_(unit, along, value=-1 / len(weight)).mul_(scale), product.sum(0)


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        x = x.type_as(self.weight)
        if x.device.type == "cpu" and x.dtype == torch.float32 and not torch.compiler.is_compiling():
            return _CpuRMSNorm.apply(x, self.weight)
        return F.rms_norm(x, self.weight.shape, self.weight, EPS)
