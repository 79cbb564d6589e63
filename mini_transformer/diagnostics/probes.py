"""The health of each layer's FFN on fixed tokens, from a separate pass over the uncompiled model."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mini_transformer.model.caller import split_result
from mini_transformer.model.gpt import Transformer
from mini_transformer.storage.records import Probe

Weights = list[Tensor]
QUIET = 0.01  # a hidden value under this share of the layer's RMS is off
FLAT = 0.05  # a gate whose activation has a slope under this is saturated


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
        row["output_ratio"] = float(_rms(found.output) / _rms(found.stream))
        row["grad_norm"] = _norm(grads.get(id(weight)) for weight in now)
        row["update_ratio"] = _norm(new - was for new, was in zip(now, old)) / max(_norm(old), 1e-30)
        with suppress(Exception):  # a user's `route` may be something else
            chosen = ffn.route(found.input)[1].flatten(0, -2).sum(0)
            row["expert_load"] = (chosen / chosen.sum()).tolist()
        rows.append(row)
    return rows


def _hidden_units(hidden: list[Tensor]) -> Probe:
    """From the hidden layer of an FFN, or of each of its experts."""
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
