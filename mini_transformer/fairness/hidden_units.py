"""Finding an FFN's hidden units, which are the input of its last projection."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from mini_transformer.errors import InputError
from mini_transformer.fairness.widths import PartSpec
from mini_transformer.model.ffn import NoFFN


def output_layers(ffn: nn.Module, spec: PartSpec) -> list[nn.Module]:
    """The layers whose input is the hidden units. It is empty if the last matrix is not a layer of its own."""
    uses = spec.traced.uses
    with_a_matrix = [name.rpartition(".")[0] for name, use in uses.items() if use.kind == "matrix"]
    writing_output = [name.rpartition(".")[0] for name, use in uses.items() if use.output]
    if any(not layer or with_a_matrix.count(layer) != 1 for layer in writing_output):
        return []
    return [ffn.get_submodule(layer) for layer in writing_output]


def add_hidden_dropout(ffn: nn.Module, spec: PartSpec, rate: float) -> None:
    layers = output_layers(ffn, spec)
    if not layers and not isinstance(ffn, NoFFN):
        raise InputError(
            f"ffn.hidden_dropout cannot find the hidden units of {spec.title}. Make its last projection a layer, "
            "such as nn.Linear, or give it a dropout of its own and set that through ffn.options."
        )
    for layer in layers:
        layer.register_forward_pre_hook(partial(_drop_input, rate))


def _drop_input(rate: float, layer: nn.Module, given: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return F.dropout(given[0], rate, layer.training), *given[1:]
