"""How an FFN is called. Beyond `forward(x)`, it may take the token ids, and add a penalty to the training loss."""

import inspect
from collections.abc import Callable

from torch import Tensor, nn

Penalty = Tensor | float


class FFNCaller:
    """Reads an FFN's signatures once, so that the training step does not."""

    def __init__(self, ffn: nn.Module) -> None:
        penalty = getattr(ffn, "penalty", None)
        self.has_penalty = callable(penalty)
        self.forward_tokens = _takes_tokens(ffn.forward)
        self.penalty_tokens = callable(penalty) and _takes_tokens(penalty)

    def __call__(self, ffn: nn.Module, x: Tensor, tokens: Tensor | None) -> tuple[Tensor, Penalty]:
        """`penalty` comes second, so that it may return a term that `forward` has stored."""
        if not self.has_penalty:
            return self.forward(ffn, x, tokens)
        output, returned = self.forward(ffn, x.clone(), tokens)  # it may work in place
        return output, returned + self.penalty(ffn, x, tokens)

    def forward(self, ffn: nn.Module, x: Tensor, tokens: Tensor | None) -> tuple[Tensor, Penalty]:
        return split_result(ffn(x, tokens=tokens) if self.forward_tokens else ffn(x))

    def penalty(self, ffn: nn.Module, x: Tensor, tokens: Tensor | None) -> Penalty:
        if not self.has_penalty:
            return 0.0
        arguments = {"tokens": tokens} if self.penalty_tokens else {}
        return ffn.penalty(x, **arguments)  # type: ignore[operator]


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


def _takes_tokens(method: Callable[..., object]) -> bool:
    return "tokens" in inspect.signature(method).parameters
