"""Looks inside the model: each FFN's health at an evaluation, and what it has learned at the end, for details.json."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mini_transformer.fairness.build import GPT
from mini_transformer.fairness.trace import PRODUCTS, Tracer, Use, memory
from mini_transformer.isolation import alone
from mini_transformer.model.caller import Caller, split_result
from mini_transformer.model.gpt import Transformer
from mini_transformer.storage.records import Bucket, Nonlinearity, Probe, Values

Weights = list[Tensor]
QUIET = 0.01  # a hidden value under this share of the layer's RMS is off
FLAT = 0.05  # a gate whose activation has a slope under this is saturated
FIFTHS = ("rarest", "rare", "middle", "common", "commonest")
POINTS, GROUPS = 41, 16  # each token tries one point of the curve, on one group of units
TAIL = 0.002  # the share of the inputs that lies beyond each end of the curve


def snapshot(ffn: nn.Module) -> Weights:
    return [weight.detach().clone() for weight in ffn.parameters()]


def _norm(tensors: Iterable[Tensor | None]) -> float:
    return float(torch.nn.utils.get_total_norm([tensor.detach() for tensor in tensors if tensor is not None]))


def _rms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x.detach().float()) / x.numel() ** 0.5


@dataclass
class _Seen:
    """What passed through one block."""

    stream: Tensor | None = None  # what the FFN's output is added to
    input: Tensor | None = None
    output: Tensor | None = None
    gate: Tensor | None = None
    hidden: dict[nn.Module, Tensor] = field(default_factory=dict)


def probe(
    model: Transformer, inputs: Tensor, targets: Tensor, outputs: list[list[nn.Module]], before: list[Weights]
) -> list[Probe]:
    """A row for each block with an FFN. What enters a block's `outputs`, the last projection, is its hidden layer."""
    loss, seen = _watch(model, inputs, targets, outputs)
    weights = list({id(w): w for block in model.blocks for w in block.ffn.parameters() if w.requires_grad}.values())
    grads = dict(zip(map(id, weights), torch.autograd.grad(loss, weights, allow_unused=True))) if weights else {}
    rows = []
    for layer, (block, found, old) in enumerate(zip(model.blocks, seen, before)):
        if found.output is None or found.stream is None:
            continue
        ffn: Any = block.ffn  # it may have an `activation` and a `route`
        now = list(ffn.parameters())
        row = Probe(layer=layer, dead_units=None, sparsity=None, gate_saturation=None, max_activation=None)
        # An expert that no token chose shows in the load, not here.
        if hidden := [units for units in found.hidden.values() if units.numel()]:
            row |= _hidden_units(hidden)
        if found.gate is not None:
            with suppress(NotImplementedError):  # a subclass with its own `forward` need have no `activation`
                row["gate_saturation"] = _saturation(ffn.activation, found.gate)
        # The block divides the FFN's output by the gain. After a post-norm, the stream was read with that gain too.
        gain = 1 if model.shape.norm_position == "post" else model.shape.ffn_gain
        row["output_ratio"] = float(_rms(found.output) / gain / _rms(found.stream))
        row["grad_norm"] = _norm(grads.get(id(weight)) for weight in now)
        row["update_ratio"] = _norm(new - was for new, was in zip(now, old)) / max(_norm(old), 1e-30)
        with suppress(Exception):  # a user's `route` may be something else
            chosen = ffn.route(found.input)[1].flatten(0, -2).sum(0)
            row["expert_load"] = (chosen / chosen.sum()).tolist()
        rows.append(row)
    return rows


def _hidden_units(hidden: list[Tensor]) -> Probe:
    """Measures the hidden layer of an FFN, or of each of its experts."""
    sizes = [units.float().flatten(0, -2).abs() for units in hidden]  # each (tokens, units)
    off_below = QUIET * _rms(torch.cat([size.flatten() for size in sizes]))
    peaks = torch.cat([size.amax(0) for size in sizes])
    return Probe(
        dead_units=float((peaks <= off_below).float().mean()),
        sparsity=sum(int((size <= off_below).sum()) for size in sizes) / sum(size.numel() for size in sizes),
        max_activation=float(peaks.max()),
    )


def _saturation(activation: Callable[[Tensor], Tensor], gate: Tensor) -> float:
    gate = gate.float().requires_grad_()
    active = activation(gate.clone())  # it may work in place
    slope = torch.autograd.grad(active.sum(), gate, materialize_grads=True)[0] if active.requires_grad else 0 * gate
    return float((slope.abs() < FLAT).float().mean())


def _watch(
    model: Transformer, inputs: Tensor, targets: Tensor, outputs: list[list[nn.Module]]
) -> tuple[Tensor, list[_Seen]]:
    seen: list[_Seen] = []  # hooks write to the last entry, so a shared FFN is seen once for each layer

    def keep(field: str, _: nn.Module, given: tuple[Tensor, ...], made: Tensor | None = None) -> None:
        setattr(seen[-1], field, (given[0] if made is None else split_result(made)[0]).detach().clone())

    def keep_hidden(layer: nn.Module, given: tuple[Tensor, ...]) -> None:
        units = given[0].detach().clone()
        seen[-1].hidden[layer] = units.movedim(1, -1) if isinstance(layer, nn.Conv1d | nn.Conv2d) else units

    with ExitStack() as hooks:
        for block, projections in zip(model.blocks, outputs):
            hooks.enter_context(block.register_forward_pre_hook(lambda *_: seen.append(_Seen())))
            if not block.has_ffn:
                continue
            reads_stream = block.ffn if block.shape.norm_position == "post" else block.ffn_norm
            hooks.enter_context(reads_stream.register_forward_pre_hook(partial(keep, "stream")))
            hooks.enter_context(block.ffn.register_forward_pre_hook(partial(keep, "input")))
            hooks.enter_context(block.ffn.register_forward_hook(partial(keep, "output")))
            for projection in projections:
                hooks.enter_context(projection.register_forward_pre_hook(keep_hidden))
            gate = getattr(block.ffn, "gate", None)
            if isinstance(gate, nn.Module) and hasattr(block.ffn, "activation"):
                hooks.enter_context(gate.register_forward_hook(partial(keep, "gate")))
        return model(inputs, targets)[0].sum() / (targets >= 0).sum(), seen


def learned_values(model: GPT) -> dict[str, Values]:
    """Summarises each scalar or vector in an FFN or in a part of the user's, apart from biases."""
    paths = tuple(f"{part.path}." for part in model.parts)
    return {
        name: Values(size=len(flat), mean=float(flat.mean()), least=float(flat.min()), most=float(flat.max()))
        for name, weight in model.named_parameters()
        if name.startswith(paths) and model.roles[name].use.kind == "vector" and weight.numel()
        for flat in [weight.detach().cpu().double().flatten()]
    }


def loss_by_token(losses: np.ndarray, targets: np.ndarray) -> dict[str, list[Bucket]]:
    """Both are (rows, context). A token's frequency is that among these targets, so all arms share the buckets."""
    scored = targets >= 0
    losses, positions, targets = losses[scored], scored.nonzero()[1], targets[scored]
    counts = np.bincount(targets)
    rarest_first = np.argsort(counts, kind="stable")
    rarer = np.empty_like(counts)
    rarer[rarest_first] = counts[rarest_first].cumsum() - counts[rarest_first]
    fifth, octave = (len(FIFTHS) * rarer // len(targets))[targets], np.ceil(np.log2(positions + 1))

    def bucket(name: str, inside: np.ndarray) -> Bucket:
        return Bucket(name=name, tokens=int(inside.sum()), loss=float(losses[inside].mean()))

    return {
        "frequency": [bucket(FIFTHS[at], fifth == at) for at in np.unique(fifth)],
        "position": [bucket(_span(positions[octave == at] + 1), octave == at) for at in np.unique(octave)],
    }


def _span(numbers: np.ndarray) -> str:
    return "-".join(map(str, dict.fromkeys([numbers.min(), numbers.max()])))


@torch.no_grad()
def middle_nonlinearity(model: GPT, tokens: Tensor) -> Nonlinearity | None:
    """Samples the nonlinearity of the middle layer's FFN. Returns None if the variant cannot be taken apart."""
    part, given = model.ffns[len(model.ffns) // 2], []
    with suppress(Exception), alone():
        with part.module.register_forward_pre_hook(lambda _, args: given.append(args[0].clone())):
            model(tokens, tokens)
        return nonlinearity(part.module, part.spec.traced.uses, given[len(given) // 2], tokens)
    return None


class _Products(Tracer):
    """Keeps what each matrix makes and what the output matrix takes. `edit` may change the former in place."""

    def __init__(self, ffn: nn.Module, x: Tensor, tokens: Tensor, uses: dict[str, Use], edit: Callable) -> None:
        super().__init__(ffn, x, tokens)
        self.known, self.edit = uses, edit
        self.made: dict[str, Tensor] = {}
        self.hidden: list[tuple[Tensor, list[str]]] = []  # with the matrices that it comes from

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = super().call(func, args, kwargs)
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
        ends = np.quantile(inputs.flatten()[: 2**20].cpu().numpy(), [TAIL, 1 - TAIL]).tolist()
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
