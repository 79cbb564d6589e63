"""Trial passes through one FFN, which give its tensors' uses and its cost."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from mini_transformer.errors import VariantError
from mini_transformer.fairness.trace import Tracer, Use
from mini_transformer.model.caller import FFNCaller
from mini_transformer.variants.registry import Site
from mini_transformer.variants.seeding import seeded

T = TypeVar("T")
TOKENS = 1024  # enough to reach most experts
MAX_REAL_PARAMETERS = 20_000_000  # a larger FFN is tried on the meta device, if it allows that


@dataclass
class Traced:
    uses: dict[str, Use]
    flops: int  # of the forward pass, for one token
    idle: int  # parameters that one token does not meet


def count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _trial_pass(
    site: Site, name: str, hidden: int, context: int, attempt: Callable[[nn.Module, Tensor, Tensor], T]
) -> T:
    """A user's variant gets real values where that is cheap, since it may branch on them or keep what it computes."""
    on_meta = site.build_on_meta(name, hidden)
    length = min(context, 2 * TOKENS)
    shape = max(TOKENS // length, 2), length
    with seeded(0, "trial"), torch.no_grad():
        if site.all_built_in or count(on_meta) > MAX_REAL_PARAMETERS:
            with suppress(RuntimeError, NotImplementedError), torch.device("meta"):
                return attempt(on_meta, torch.empty(*shape, site.d_model), torch.empty(shape, dtype=torch.long))
        with torch.device("cpu"):
            ffn = site.build(name, hidden)
            for weight in ffn.parameters():
                if weight.requires_grad and weight.ndim > 1:
                    weight.normal_(0, site.d_model**-0.5)
            return attempt(ffn, torch.randn(*shape, site.d_model), torch.randint(site.vocab_size, shape))


def _flops(ffn: nn.Module, x: Tensor, tokens: Tensor) -> int:
    with FlopCounterMode(display=False) as counter, torch.enable_grad():
        FFNCaller(ffn)(ffn, x, tokens)
    return round(counter.get_total_flops() / tokens.numel())


def flops(site: Site, name: str, hidden: int, context: int) -> int:
    return _trial_pass(site, name, hidden, context, _flops)


def trace(site: Site, name: str, hidden: int, context: int) -> Traced:
    def attempt(ffn: nn.Module, x: Tensor, tokens: Tensor) -> Traced:
        with Tracer(ffn, (x, tokens)) as whole:
            output = FFNCaller(ffn)(ffn, x, tokens)
            if not isinstance(output, Tensor) or output.shape != x.shape:
                what = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
                raise VariantError(
                    f"ffn={name} must return a tensor of its input's shape, {tuple(x.shape)}, not {what}."
                )
            FFNCaller(ffn).penalty(ffn, x, tokens)
        idle = 0
        with suppress(Exception), Tracer(ffn, (x, tokens)) as single:  # it may need a longer input
            FFNCaller(ffn)(ffn, x[:1, :1], tokens[:1, :1])
            idle = count(ffn) - single.active()
        return Traced(whole.uses(output), _flops(ffn, x, tokens), idle)

    return _trial_pass(site, name, hidden, context, attempt)
