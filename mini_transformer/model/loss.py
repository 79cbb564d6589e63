"""Cross-entropy from the last hidden state, without holding all the fp32 logits of a large vocabulary."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

MAX_LOGITS = 2**26  # 256 MB in fp32


class _CpuCrossEntropy(torch.autograd.Function):
    """Works in one buffer of logits where autograd would fill five, since memory traffic is what a CPU waits for."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, head: Tensor, targets: Tensor) -> Tensor:
        counted, index = targets[:, None] >= 0, targets[:, None].clamp(min=0)
        logits = F.linear(x, head)
        right = logits.sub_(logits.amax(-1, keepdim=True)).gather(1, index)
        total = logits.clamp_(min=-60).exp_().sum(-1, keepdim=True)  # smaller terms would be slow denormals
        ctx.save_for_backward(x, head, logits.scatter_add_(1, index, -total), counted / total)  # total * (p - one-hot)
        return ((total.log() - right) * counted)[:, 0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:  # type: ignore[override]
        x, head, error, scale = ctx.saved_tensors
        scale = scale * grad[:, None]
        return (error @ head).mul_(scale), error.T @ (x * scale), None


def _losses(x: Tensor, head: Tensor, targets: Tensor, z_loss: float) -> tuple[Tensor, Tensor]:
    if x.device.type == "cpu" and not (z_loss or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling()):
        return _CpuCrossEntropy.apply(x, head, targets), x.new_zeros(())
    logits = F.linear(x, head).type_as(head)
    penalty = z_loss * logits.logsumexp(-1).square().sum() if z_loss else logits.new_zeros(())
    return F.cross_entropy(logits, targets, reduction="none", ignore_index=-1), penalty


def token_losses(x: Tensor, head: Tensor, targets: Tensor, z_loss: float) -> tuple[Tensor, Tensor]:
    """The loss of each target (0 where it is -1), and the mean z-loss."""
    x, flat = x.flatten(0, 1), targets.flatten()
    rows = max(MAX_LOGITS // len(head), 1)
    if len(x) <= rows or torch.compiler.is_compiling():  # the compiler fuses the upcast into the softmax
        losses, penalty = _losses(x, head, flat, z_loss)
    else:
        chunks = zip(x.split(rows), flat.split(rows))
        parts = [checkpoint(_losses, xs, head, ys, z_loss, use_reentrant=False) for xs, ys in chunks]
        losses, penalty = torch.cat([part[0] for part in parts]), torch.stack([part[1] for part in parts]).sum()
    return losses.view_as(targets), penalty / len(x)
