"""The evaluation loop, for a run that is training and for one that is stored."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mini_transformer.data.batches import Rows
from mini_transformer.model.gpt import Transformer
from mini_transformer.training.hardware import DTYPES

BATCH_TOKENS = 4096


@torch.no_grad()
def target_losses(model: nn.Module, rows: Rows, batch_size: int) -> Tensor:
    """The loss of each target, and 0 where it is -1. `model` is any module from tokens to logits."""
    device = next(model.parameters(), torch.empty(0)).device
    inputs, targets = (torch.from_numpy(part).to(device).split(batch_size) for part in rows)
    losses = []
    for x, y in zip(inputs, targets):
        if isinstance(model, Transformer):  # which need not hold all the logits at once
            losses.append(model(x, y)[0])
        else:
            losses.append(F.cross_entropy(model(x).float().mT, y, ignore_index=-1, reduction="none"))
    return torch.cat(losses)


def stored_losses(model: nn.Module, rows: Rows, precision: str) -> Tensor:
    """The same in evaluation mode and in float64, on the CPU. The model is left in the mode that it had."""
    device, was_training, mixed = next(model.parameters(), torch.empty(0)).device, model.training, precision != "fp32"
    try:
        with torch.autocast(device.type, DTYPES[precision] if mixed else None, mixed):
            return target_losses(model.eval(), rows, max(BATCH_TOKENS // rows[0].shape[1], 1)).cpu().double()
    finally:
        model.train(was_training)


def mean_loss(model: nn.Module, rows: Rows, precision: str) -> float:
    return float(stored_losses(model, rows, precision).sum()) / int((rows[1] >= 0).sum())
