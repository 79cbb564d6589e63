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
from mini_transformer.fairness.build import GPT
from mini_transformer.fairness.state import state_restored
from mini_transformer.model.caller import FFNCaller

TOLERANCE = 1e-3  # of the output's RMS, which is far above rounding in fp32


class _NoDropout(TorchFunctionMode):
    """Which units an expert drops depends on how many tokens it gets, later ones too, yet tells nothing about them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is F.dropout else func(*args, **(kwargs or {}))


@contextmanager
def _full_precision() -> Iterator[None]:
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
def require_causal(model: GPT, trained: bool) -> None:
    """Changes the later positions of each layer's input, and watches the earlier ones of its output."""
    shape, device = model.config.model, model.tokens.weight.device
    draw = torch.Generator().manual_seed(0)
    x, other_x = torch.randn(2, 2, shape.context, shape.d_model, generator=draw).to(device)
    ids, other_ids = torch.randint(model.tokens.num_embeddings, (2, 2, shape.context), generator=draw).to(device)
    other_x = 3 * other_x + 1  # so that any statistic moves
    cuts = {1, shape.context // 2, shape.context // 2 + 1, shape.context - 1} & set(range(1, shape.context))

    def output(ffn: nn.Module, training: bool, cut: int) -> Tensor:
        """With the input replaced from position `cut` on."""
        given = torch.cat([x[:, :cut], other_x[:, cut:]], 1)
        tokens = torch.cat([ids[:, :cut], other_ids[:, cut:]], 1)
        with state_restored(ffn), _NoDropout():
            if training:
                torch.manual_seed(0)  # noise is allowed in training
            return FFNCaller(ffn)(ffn.train(training), given, tokens).float()

    def looks_ahead(ffn: nn.Module, training: bool) -> bool:
        before = output(ffn, training, shape.context)
        allowed = TOLERANCE * before.square().mean().sqrt()
        return any(((output(ffn, training, cut) - before)[:, :cut].abs() > allowed).any() for cut in cuts)

    with torch.random.fork_rng([device] if device.type == "cuda" else []), _full_precision():
        for ffn, training in itertools.product(model.ffns, (False, True)):
            if looks_ahead(ffn.module, training):
                age = "trained" if trained else "new"
                mode = "in training mode" if training else "or at random, in evaluation"
                raise VariantError(
                    f"ffn={ffn.spec.ffn} looks ahead: in layer {ffn.spec.site.layer} of the {age} "
                    f"model, its output at a position changes with later positions, {mode}. Its input is "
                    "(batch, position, d_model): use no later position, and no statistic over positions or the batch."
                )
