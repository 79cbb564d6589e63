"""Cross-entropy from the last hidden state, without holding all the fp32 logits of a large vocabulary."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

MAX_LOGITS = 2**26  # 256 MB in fp32
Head = Callable[[Tensor], Tensor]


def token_losses(x: Tensor, head: Head, vocab_size: int, targets: Tensor, z_loss: float) -> tuple[Tensor, Tensor]:
    """The loss of each target (0 where it is -1), and the mean z-loss."""
    x, flat_targets = x.flatten(0, 1), targets.flatten()
    rows = max(MAX_LOGITS // vocab_size, 1)
    if len(x) <= rows or torch.compiler.is_compiling():  # the compiler fuses the upcast into the softmax
        losses, penalty = _losses(x, head, flat_targets, z_loss)
    else:
        chunks = zip(x.split(rows), flat_targets.split(rows))
        parts = [checkpoint(_losses, xs, head, ys, z_loss, use_reentrant=False) for xs, ys in chunks]
        losses = torch.cat([chunk_losses for chunk_losses, _ in parts])
        penalty = torch.stack([chunk_penalty for _, chunk_penalty in parts]).sum()
    return losses.view_as(targets), penalty / len(x)


def _losses(x: Tensor, head: Head, targets: Tensor, z_loss: float) -> tuple[Tensor, Tensor]:
    logits = head(x)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))  # the softmax needs more than 16 bits
    penalty = logits.new_zeros(())
    if z_loss:
        penalty = z_loss * logits.logsumexp(-1).square().sum()
    return F.cross_entropy(logits, targets, reduction="none", ignore_index=-1), penalty
