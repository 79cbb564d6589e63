"""details.json: what a finished run leaves for the report to explain its loss with."""

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from mini_transformer.fairness.build import GPT
from mini_transformer.fairness.nonlinearity import nonlinearity
from mini_transformer.storage.records import Bucket, Nonlinearity, Values
from mini_transformer.training.parallel import alone

FIFTHS = ("rarest", "rare", "middle", "common", "commonest")


def learned_values(model: GPT) -> dict[str, Values]:
    """Of each scalar or vector in an FFN or in a part of the user's, apart from biases."""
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
    """Of the FFN halfway up. A variant that cannot be taken apart has none, and its run is not the worse for that."""
    part, given = model.ffns[len(model.ffns) // 2], []
    with suppress(Exception), alone():
        with part.module.register_forward_pre_hook(lambda _, args: given.append(args[0].clone())):
            model(tokens, tokens)
        return nonlinearity(part.module, part.spec.traced.uses, given[len(given) // 2], tokens)
    return None
