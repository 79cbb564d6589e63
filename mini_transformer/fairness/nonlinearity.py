"""What an FFN's nonlinearity is given, and the function that it has learned, however the variant spells them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mini_transformer.fairness.trace import PRODUCTS, Tracer, Use, memory
from mini_transformer.model.caller import Caller
from mini_transformer.storage.records import Nonlinearity

POINTS, GROUPS = 41, 16  # each token tries one point of the curve, on one group of units
TAIL = 0.002  # the share of the inputs that lies beyond each end of the curve


class _Products(Tracer):
    """Keeps what each matrix makes and what the output matrix takes. `edit` may change the former in place."""

    def __init__(self, ffn: nn.Module, x: Tensor, tokens: Tensor, uses: dict[str, Use], edit: Callable) -> None:
        super().__init__(ffn, x, tokens)
        self.known, self.edit = uses, edit
        self.made: dict[str, Tensor] = {}
        self.hidden: list[tuple[Tensor, list[str]]] = []  # with the matrices that it comes from

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if (left := PRODUCTS.get(func.overloadpacket.__name__)) is None or not self._of(args[left]).from_input:
            return result
        for name in self.contents[memory(result)].made_by:
            if self.known[name].output:
                self.hidden.append((args[left].clone(), list(self._of(args[left]).last)))
            else:
                self.edit(name, result)
                self.made[name] = result.clone()
        return result


@torch.no_grad()
def nonlinearity(ffn: nn.Module, uses: dict[str, Use], x: Tensor, tokens: Tensor) -> Nonlinearity | None:
    """A gated FFN has several branches. This is of the least linear one, with the others held at 1.

    It is None unless there is one hidden layer, whose units each have one input from each branch.
    """
    copies = -(-POINTS * GROUPS // tokens.numel())
    x, tokens = x.repeat(copies, 1, 1), tokens.repeat(copies, 1)

    def watch(edit: Callable[[str, Tensor], None]) -> _Products:
        with _Products(ffn, given := x.clone(), tokens, uses, edit) as seen:
            Caller(ffn)(ffn, given, tokens)
        return seen

    seen = watch(lambda name, made: None)
    if len(seen.hidden) != 1 or not (sources := seen.hidden[0][1]) or not set(sources) <= set(seen.made):
        return None
    rows, width = tokens.numel(), seen.hidden[0][0].shape[-1]
    if any(seen.made[name].shape != (rows, width * uses[name].parts) for name in sources):
        return None

    def curves(branch: str, columns: slice) -> tuple[Tensor, Tensor, Tensor]:
        """The real inputs, the points, and each unit's value at each point."""
        inputs, units = seen.made[branch][:, columns], torch.arange(width, device=x.device)
        ends = inputs.flatten()[: 2**20].quantile(inputs.new_tensor([TAIL, 1 - TAIL])).tolist()
        points = torch.linspace(ends[0], ends[1], POINTS, device=x.device)
        at = torch.arange(POINTS, device=x.device)[:, None] * GROUPS + units % GROUPS
        tried = inputs.clone()
        tried[at, units] = points[:, None]

        def edit(name: str, made: Tensor) -> None:
            if name in sources:
                made.fill_(1)
            if name == branch:
                made[:, columns] = tried

        return inputs, points, watch(edit).hidden[0][0].view(rows, width)[at, units]

    branches = [(name, slice(part * width, (part + 1) * width)) for name in sources for part in range(uses[name].parts)]
    inputs, points, values = max((curves(*branch) for branch in branches), key=lambda found: _bend(found[2].cpu()))
    low, median, high = values.quantile(values.new_tensor([0.1, 0.5, 0.9]), dim=1).tolist()
    counts = inputs.cpu().histc(POINTS - 1, float(points[0]), float(points[-1]))
    return Nonlinearity(x=points.tolist(), share=(counts / inputs.numel()).tolist(), low=low, median=median, high=high)


def _bend(values: Tensor) -> float:
    return float(values.diff(n=2, dim=0).abs().sum())
