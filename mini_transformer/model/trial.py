"""Trial passes through one FFN, which give its tensors' uses and its cost."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from mini_transformer.errors import VariantError
from mini_transformer.model.registry import Caller, Site, is_built_in
from mini_transformer.model.seeding import seeded
from mini_transformer.model.trace import Tracer, Use

T = TypeVar("T")
TOKENS = 1024  # enough to reach most experts
MOST_REAL = 20_000_000  # parameters; a larger FFN is tried without memory if it allows that


@dataclass
class Traced:
    uses: dict[str, Use]
    flops: int  # of the forward pass, for one token
    idle: int  # parameters that one token does not meet


def count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _tried(site: Site, name: str, hidden: int, context: int, attempt: Callable[[Any, Tensor, Tensor], T]) -> T:
    """A user's variant gets real values where that is cheap, since it may branch on them or keep what it computes."""
    sketch = site.sketch(name, hidden)
    length = min(context, 2 * TOKENS)
    shape = max(TOKENS // length, 2), length
    with seeded(0, "trial"), torch.no_grad():
        if all(map(is_built_in, site.classes)) or count(sketch) > MOST_REAL:
            with suppress(RuntimeError, NotImplementedError), torch.device("meta"):
                return attempt(sketch, torch.empty(*shape, site.d_model), torch.empty(shape, dtype=torch.long))
        with torch.device("cpu"):
            ffn = site.build(name, hidden)
            for weight in ffn.parameters():
                if weight.requires_grad and weight.ndim > 1:
                    weight.normal_(0, site.d_model**-0.5)
            return attempt(ffn, torch.randn(*shape, site.d_model), torch.randint(site.vocab_size, shape))


def _flops(ffn: nn.Module, x: Tensor, tokens: Tensor) -> int:
    with FlopCounterMode(display=False) as counter, torch.enable_grad():
        Caller(ffn)(ffn, x, tokens)
    return round(counter.get_total_flops() / tokens.numel())


def flops(site: Site, name: str, hidden: int, context: int) -> int:
    return _tried(site, name, hidden, context, _flops)


def trace(site: Site, name: str, hidden: int, context: int) -> Traced:
    def attempt(ffn: Any, x: Tensor, tokens: Tensor) -> Traced:
        with Tracer(ffn, (x, tokens)) as whole:
            output = Caller(ffn)(ffn, x, tokens)
            if not isinstance(output, Tensor) or output.shape != x.shape:
                what = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
                raise VariantError(
                    f"ffn={name} must return a tensor of its input's shape, {tuple(x.shape)}, not {what}."
                )
            Caller(ffn).penalty(ffn, x, tokens)
        idle = 0
        with suppress(Exception), Tracer(ffn, (x, tokens)) as single:  # it may need a longer input
            Caller(ffn)(ffn, x[:1, :1], tokens[:1, :1])
            idle = count(ffn) - single.active()
        return Traced(whole.uses(output), _flops(ffn, x, tokens), idle)

    return _tried(site, name, hidden, context, attempt)
