"""The loss with quantised FFNs, and how sparse their hidden layers can be made. Each changes the run's model."""

import math

import numpy as np
import torch
from torch import Tensor

from mini_transformer.errors import InputError
from mini_transformer.fairness.build import GPT
from mini_transformer.run.load import Run
from mini_transformer.scores.intercept import changing_activations
from mini_transformer.training.evaluation import mean_loss
from mini_transformer.training.hardware import pick_device

GROUP = 32  # weights that share a scale in int4
MORE_PERPLEXITY = 0.01
HALVINGS = 8  # so the share is found to within 0.4%


def quantised(x: Tensor, bits: int, axis: int | None = None) -> Tensor:
    """Symmetric. The values along `axis` share a scale, and with None all do."""
    if not x.numel():
        return x
    largest = x.abs().amax() if axis is None else x.abs().amax(axis, keepdim=True)
    scale = largest.clamp(min=1e-30) / (2 ** (bits - 1) - 1)
    return torch.empty_like(x).copy_((x * (1 / scale)).round() * scale)  # in the same layout, which a kernel may need


@torch.no_grad()
def quantise_weights(model: GPT, bits: int, group: int | None = None) -> None:
    """Each output channel of each FFN matrix has its own scale, or one for every `group` of its inputs."""
    for name, weight in model.named_parameters():
        role = model.roles[name]
        if role.part == "ffn" and role.use.kind == "matrix":
            axis = role.use.fan_in_axis
            weight.data = weight.data.contiguous()
            for matrix in role.matrices(weight):
                for part in matrix.split(group or matrix.shape[axis], axis):
                    part.copy_(quantised(part, bits, axis))


def _model(run: Run) -> GPT:
    """On an accelerator, if the run was trained on one and there is one here."""
    was_on_cpu = not run.result or run.result.hardware["device"] == "cpu"
    if was_on_cpu:
        return run.model
    return run.model.to(pick_device("auto").type)  # which is the current GPU, if it is one


def _loss(run: Run) -> float:
    return mean_loss(run.model, run.rows[run.held_out], "fp32")


def int8(run: Run) -> float:
    quantise_weights(_model(run), bits=8)
    with changing_activations(run.model, lambda x, _: quantised(x, bits=8)):
        return _loss(run)


def int4(run: Run) -> float:
    quantise_weights(_model(run), bits=4, group=GROUP)
    return _loss(run)


def sparsity(run: Run) -> float | None:
    """The share of hidden values that can be zeroed, smallest first in each layer. None without an FFN."""
    if not any(_model(run).widths):
        return None
    loss, best = _with_smallest_zeroed(run, 0.0)
    low, high = 0.0, 1.0
    for _ in range(HALVINGS):
        share = (low + high) / 2
        sparse_loss, zeros = _with_smallest_zeroed(run, share)
        if sparse_loss <= loss + math.log1p(MORE_PERPLEXITY):
            low, best = share, max(best, zeros)
        else:
            high = share
    return best


def _with_smallest_zeroed(run: Run, share: float) -> tuple[float, float]:
    """The loss, and the share of hidden values that were then zero."""
    zeros = values = 0

    def zero_smallest(x: Tensor, is_hidden: bool) -> Tensor:
        nonlocal zeros, values
        if not is_hidden:
            return x
        if count := int(share * x.numel()):
            size = x.abs()
            x = x * (size > float(np.partition(size.cpu().numpy(), count - 1, axis=None)[count - 1]))
        zeros, values = zeros + x.numel() - int(x.count_nonzero()), values + x.numel()
        return x

    with changing_activations(run.model, zero_smallest):
        loss = _loss(run)
    if not values:
        raise InputError("its hidden values cannot be found, since no matrix product gives its output")
    return loss, zeros / values
