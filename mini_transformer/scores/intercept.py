"""Changing what enters an FFN's matrices, however the variant spells its products."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from mini_transformer.fairness.build import GPT
from mini_transformer.fairness.trace import PRODUCTS, Tracer, Use, memory

Change = Callable[[Tensor, bool], Tensor]  # from activations, and whether an output matrix is about to take them


class _Interceptor(Tracer):
    def __init__(self, ffn: nn.Module, x: Tensor, tokens: Tensor, uses: dict[str, Use], change: Change) -> None:
        super().__init__(ffn, x, tokens)
        self.known, self.change = uses, change

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, args = func.overloadpacket.__name__, list(args)
        if op in PRODUCTS or op == "convolution":
            left = PRODUCTS.get(op, 0)
            for place, other in (left, left + 1), (left + 1, left):
                given, weights = self._of(args[place]), self._of(args[other]).derived_from
                if given.from_input and weights:
                    self.alive.append(args[place])
                    args[place] = self.change(args[place], any(self.known[name].output for name in weights))
                    self.contents[memory(args[place])] = given
        return super().__torch_dispatch__(func, types, args, kwargs)


@contextmanager
def changing_activations(model: GPT, change: Change) -> Iterator[None]:
    uses = {ffn.module: ffn.spec.traced.uses for ffn in model.ffns}
    with ExitStack() as hooks, ExitStack() as intercepting:

        def enter(ffn: nn.Module, given: tuple[Tensor, ...], named: dict[str, Tensor]) -> None:
            intercepting.enter_context(_Interceptor(ffn, given[0], named.get("tokens", given[0]), uses[ffn], change))

        for ffn in uses:
            hooks.enter_context(ffn.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(ffn.register_forward_hook(lambda *_: intercepting.close()))
        yield
