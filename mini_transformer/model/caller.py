"""How an FFN is called. Beyond `forward(x)`, it may take the token ids and have a `penalty`."""

import inspect
from collections.abc import Callable

from torch import Tensor, nn


class FFNCaller:
    """Reads an FFN's signatures once, so that the training step does not."""

    def __init__(self, ffn: nn.Module) -> None:
        penalty = getattr(ffn, "penalty", None)
        self.has_penalty = callable(penalty)
        self.forward_tokens = _takes_tokens(ffn.forward)
        self.penalty_tokens = callable(penalty) and _takes_tokens(penalty)

    def __call__(self, ffn: nn.Module, x: Tensor, tokens: Tensor | None) -> Tensor:
        if self.forward_tokens:
            return ffn(x, tokens=tokens)
        return ffn(x)

    def penalty(self, ffn: nn.Module, x: Tensor, tokens: Tensor | None) -> Tensor | float:
        if not self.has_penalty:
            return 0.0
        arguments = {"tokens": tokens} if self.penalty_tokens else {}
        return ffn.penalty(x, **arguments)  # type: ignore[operator]


def has_own_init(ffn: nn.Module) -> bool:
    """Whether it has a `reset_parameters` other than one that it inherits from a layer of torch's."""
    reset = getattr(ffn, "reset_parameters", None)
    return not getattr(reset, "__module__", "torch.").startswith("torch.")


def _takes_tokens(method: Callable[..., object]) -> bool:
    return "tokens" in inspect.signature(method).parameters
