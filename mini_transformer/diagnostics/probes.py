"""The health of each layer's FFN on fixed tokens, from a separate pass over the uncompiled model."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from mini_transformer.storage.records import Row

Weights = list[Tensor]
QUIET = 0.01  # a hidden value under this share of the layer's RMS is off
FLAT = 0.05  # a gate whose activation has a slope under this is saturated


def snapshot(ffn: nn.Module) -> Weights:
    return [weight.detach().clone() for weight in ffn.parameters()]


def _norm(tensors: Any) -> float:
    return float(torch.nn.utils.get_total_norm([tensor.detach() for tensor in tensors if tensor is not None]))


def _rms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x.detach().float()) / x.numel() ** 0.5


def probe(
    model: Any, inputs: Tensor, targets: Tensor, outputs: list[list[nn.Linear]], before: list[Weights]
) -> list[Row]:
    """A row for each block. What enters a block's `outputs`, the FFN's last projection, is its hidden layer."""
    layers: list[Row] = []
    seen: list[dict[str, Any]] = []  # hooks write to the last entry, so a shared FFN is seen once for each layer
    with ExitStack() as hooks:

        def watch(module: nn.Module, key: str, output: bool = False) -> None:
            def hook(_: nn.Module, given: tuple[Tensor, ...], made: Tensor) -> None:
                seen[-1].setdefault(key, {})[module] = (made if output else given[0]).detach()

            hooks.enter_context(module.register_forward_hook(hook))

        for block, projections in zip(model.blocks, outputs):
            hooks.enter_context(block.register_forward_pre_hook(lambda *_: seen.append({})))
            watch(block.ffn_norm, "stream")
            watch(block.ffn, "input")
            watch(block.ffn, "output", output=True)
            for projection in projections:
                watch(projection, "hidden")
            if hasattr(block.ffn, "gate") and hasattr(block.ffn, "activation"):
                watch(block.ffn.gate, "gate", output=True)
        model.eval()
        hooks.callback(model.train)
        loss = model(inputs, targets)[0].sum() / (targets >= 0).sum()

    weights = list({id(w): w for block in model.blocks for w in block.ffn.parameters() if w.requires_grad}.values())
    grads = dict(zip(map(id, weights), torch.autograd.grad(loss, weights, allow_unused=True))) if weights else {}
    for block, found, old in zip(model.blocks, seen, before):
        ffn, now = block.ffn, list(block.ffn.parameters())
        layer: Row = dict.fromkeys(("dead_units", "sparsity", "gate_saturation", "max_activation"))
        # An expert that no token chose shows in the load, not here.
        if hidden := [h.float().flatten(0, -2).abs() for h in found.get("hidden", {}).values() if h.numel()]:
            line = QUIET * _rms(torch.cat([h.flatten() for h in hidden]))
            peaks = torch.cat([h.amax(0) for h in hidden])
            layer["dead_units"] = float((peaks <= line).float().mean())
            layer["sparsity"] = sum(int((h <= line).sum()) for h in hidden) / sum(h.numel() for h in hidden)
            layer["max_activation"] = float(peaks.max())
        if "gate" in found:
            gate = found["gate"][ffn.gate].float().requires_grad_()
            (slope,) = torch.autograd.grad(ffn.activation(gate).sum(), gate)
            layer["gate_saturation"] = float((slope.abs() < FLAT).float().mean())
        layer["output_ratio"] = float(_rms(found["output"][ffn]) / _rms(found["stream"][block.ffn_norm]))
        layer["grad_norm"] = _norm(grads.get(id(weight)) for weight in now)
        layer["update_ratio"] = _norm(new - was for new, was in zip(now, old)) / max(_norm(old), 1e-30)
        if hasattr(ffn, "route"):
            chosen = ffn.route(found["input"][ffn])[1].flatten(0, -2).sum(0)
            layer["expert_load"] = (chosen / chosen.sum()).tolist()
        layers.append(layer)
    return layers
