"""A variant that reads later positions sees its own targets, and would beat every honest one."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mini_transformer.errors import VariantError

TOLERANCE = 1e-3  # of the output's RMS, which is far above rounding in fp32


@contextmanager
def untouched(module: nn.Module) -> Iterator[None]:
    """Undoes what forward passes do to a module: running statistics, counters, caches, and its mode."""
    tensors = [(tensor, tensor.detach().clone()) for tensor in (*module.parameters(), *module.buffers())]
    states = [(inner, dict(vars(inner)), dict(inner._buffers)) for inner in module.modules()]
    try:
        yield
    finally:
        for tensor, value in tensors:
            tensor.data.copy_(value)
        for inner, attributes, buffers in states:
            vars(inner).clear()
            vars(inner).update(attributes)
            inner._buffers.update(buffers)


class _NoDropout(TorchFunctionMode):
    """Which units an expert drops depends on how many tokens it gets, later ones too, yet tells nothing about them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is F.dropout else func(*args, **(kwargs or {}))


@contextmanager
def _exact() -> Iterator[None]:
    """Without TF32, whose rounding could pass for a leak, and with every kernel allowed."""
    precision, deterministic = torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled()
    torch.set_float32_matmul_precision("highest")
    torch.use_deterministic_algorithms(False)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(precision)
        torch.use_deterministic_algorithms(deterministic)


@torch.no_grad()
def require_causal(model: Any, trained: bool) -> None:
    """Changes the later positions of each layer's input, and watches the earlier ones of its output."""
    shape, device = model.config.model, model.tokens.weight.device
    draw = torch.Generator().manual_seed(0)
    x, other_x = torch.randn(2, 2, shape.context, shape.d_model, generator=draw).to(device)
    ids, other_ids = torch.randint(model.tokens.num_embeddings, (2, 2, shape.context), generator=draw).to(device)
    other_x = 3 * other_x + 1  # so that any statistic moves
    cuts = {1, shape.context // 2, shape.context // 2 + 1, shape.context - 1} & set(range(1, shape.context))

    def output(block: Any, training: bool, cut: int) -> Tensor:
        given, tokens = (torch.cat([a[:, :cut], b[:, cut:]], 1) for a, b in ((x, other_x), (ids, other_ids)))
        with untouched(block.ffn), _NoDropout():
            if training:
                torch.manual_seed(0)  # noise is allowed in training
            return block.run_ffn(block.ffn.train(training), given, tokens).float()

    with torch.random.fork_rng([device] if device.type == "cuda" else []), _exact():
        for (layer, block), training in itertools.product(enumerate(model.blocks), (False, True)):
            before = output(block, training, shape.context)
            allowed = TOLERANCE * before.square().mean().sqrt()
            if any(((output(block, training, cut) - before)[:, :cut].abs() > allowed).any() for cut in cuts):
                age = "trained" if trained else "new"
                mode = "in training mode" if training else "or at random, in evaluation"
                raise VariantError(
                    f"ffn={model.specs[layer].ffn} looks ahead: in layer {layer} of the {age} "
                    f"model, its output at a position changes with later positions, {mode}. Its input is "
                    "(batch, position, d_model): use no later position, and no statistic over positions or the batch."
                )
