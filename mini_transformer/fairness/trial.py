"""Trial passes through one part, which give its tensors' uses and its cost."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

from mini_transformer.errors import VariantError
from mini_transformer.fairness.flops import flop_counter
from mini_transformer.fairness.trace import Tracer, Use
from mini_transformer.model.caller import Caller
from mini_transformer.variants.registry import title
from mini_transformer.variants.seeding import seeded
from mini_transformer.variants.site import Site

T = TypeVar("T")
TOKENS = 1024  # enough to reach most experts
MAX_REAL_PARAMETERS = 20_000_000  # a larger FFN is tried on the meta device, if it allows that


@dataclass
class Traced:
    uses: dict[str, Use]
    flops: int  # of the forward pass, for one token
    idle: int  # parameters that one token does not meet
    free: list[str]  # matrices that are used, and have no FLOPs counted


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
    with flop_counter() as counter, torch.enable_grad():
        Caller(ffn).forward(ffn, x, tokens)
    return round(counter.get_total_flops() / tokens.numel())


def flops(site: Site, name: str, hidden: int, context: int) -> int:
    return _trial_pass(site, name, hidden, context, _flops)


def trace(site: Site, name: str, hidden: int, context: int) -> Traced:
    def attempt(ffn: nn.Module, x: Tensor, tokens: Tensor) -> Traced:
        call = Caller(ffn)
        with Tracer(ffn, x, tokens) as whole:
            output, returned = call.forward(ffn, x, tokens)
            _require_output(site, name, output, x)
            _require_penalty(name, returned, "as the second value of forward")
            _require_penalty(name, call.penalty(ffn, x, tokens), "from penalty")
        if name.startswith("norm:") and (call.has_penalty or isinstance(returned, Tensor)):
            raise VariantError(f"{title(name)} has a penalty, which only an FFN or an attention may add to the loss.")
        idle = 0
        with suppress(Exception), Tracer(ffn, x, tokens) as single:  # it may need a longer input
            call.forward(ffn, x[:1, :1], tokens[:1, :1])
            idle = count(ffn) - single.active()
        uses = whole.uses(output)
        return Traced(uses, _flops(ffn, x, tokens), idle, whole.free_matrices(uses))

    return _trial_pass(site, name, hidden, context, attempt)


def _describe(value: object) -> str:
    return f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"


def _require_output(site: Site, name: str, output: object, x: Tensor) -> None:
    if not isinstance(output, Tensor) or output.shape != x.shape:
        wanted = f"a tensor of its input's shape, {tuple(x.shape)}"
        raise site.refusal(name, f"{title(name)} must return {wanted}, not {_describe(output)}.")


def _require_penalty(name: str, penalty: object, where: str) -> None:
    if not (penalty.numel() == 1 if isinstance(penalty, Tensor) else isinstance(penalty, int | float)):
        raise VariantError(
            f"{title(name)} returns {_describe(penalty)} {where}. A penalty must be one number, to add to the loss."
        )
