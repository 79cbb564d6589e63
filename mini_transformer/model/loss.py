"""Cross-entropy from the last hidden state, without holding all the fp32 logits of a large vocabulary."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

MAX_LOGITS = 2**26  # 256 MB in fp32


def _losses(x: Tensor, head: Tensor, targets: Tensor, z_loss: float) -> tuple[Tensor, Tensor]:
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
