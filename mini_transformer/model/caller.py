"""How an FFN or an attention is called. Beyond `forward(x)`, it may take more, and add a penalty to the loss."""

import inspect
from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from mini_transformer.model.attention import rotate

Penalty = Tensor | float


class Caller:
    """Reads a part's signatures once, so that the training step does not."""

    def __init__(self, part: nn.Module) -> None:
        penalty = getattr(part, "penalty", None)
        self.has_penalty = callable(penalty)
        self.takes_tokens, self.takes_rotate = _takes(part.forward, "tokens"), _takes(part.forward, "rotate")
        self.penalty_takes_tokens = callable(penalty) and _takes(penalty, "tokens")

    def __call__(
        self, part: nn.Module, x: Tensor, tokens: Tensor | None, rotary: Tensor | None = None
    ) -> tuple[Tensor, Penalty]:
        """`penalty` comes second, so that it may return a term that `forward` has stored."""
        if not self.has_penalty:
            return self.forward(part, x, tokens, rotary)
        output, returned = self.forward(part, x.clone(), tokens, rotary)  # it may work in place
        return output, returned + self.penalty(part, x, tokens)

    def forward(
        self, part: nn.Module, x: Tensor, tokens: Tensor | None, rotary: Tensor | None = None
    ) -> tuple[Tensor, Penalty]:
        more: dict[str, object] = {"tokens": tokens} if self.takes_tokens else {}
        if self.takes_rotate:
            more["rotate"] = partial(rotate, table=rotary)
        return split_result(part(x, **more))

    def penalty(self, part: nn.Module, x: Tensor, tokens: Tensor | None) -> Penalty:
        if not self.has_penalty:
            return 0.0
        more = {"tokens": tokens} if self.penalty_takes_tokens else {}
        return part.penalty(x, **more)  # type: ignore[operator]


def split_result(result: Tensor | tuple[Tensor, Penalty | None]) -> tuple[Tensor, Penalty]:
    """`forward` returns its output, or that and a penalty."""
    if not isinstance(result, tuple) or len(result) != 2:
        return result, 0.0  # type: ignore[return-value]
    output, penalty = result
    return output, 0.0 if penalty is None else penalty


def after_step_methods(module: nn.Module) -> list[Callable[[], object]]:
    """Its own `after_step`, or else those of the modules inside it, such as experts."""
    if callable(method := getattr(module, "after_step", None)):
        return [method]
    return list(dict.fromkeys(method for child in module.children() for method in after_step_methods(child)))


def has_own_init(ffn: nn.Module) -> bool:
    """Whether it has a `reset_parameters` other than one that it inherits from a layer of torch's."""
    reset = getattr(ffn, "reset_parameters", None)
    return not getattr(reset, "__module__", "torch.").startswith("torch.")


def _takes(method: Callable[..., object], name: str) -> bool:
    return name in inspect.signature(method).parameters
