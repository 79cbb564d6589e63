"""Each weight is drawn from (seed, its name), so every variant starts from the same embeddings and attention."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from mini_transformer.config.schema import Config, derive_seed

GPT2_STD = 0.02


@contextmanager
def seeded(seed: int, name: str) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, name))
        yield


def output_layers(branch: nn.Module, d_model: int) -> list[nn.Linear]:
    """The layers that write to the residual stream: those named `down`, or else the last that has its width."""
    linears = {name: layer for name, layer in branch.named_modules() if isinstance(layer, nn.Linear)}
    named = [layer for name, layer in linears.items() if name.split(".")[-1] == "down"]
    return named or [layer for layer in linears.values() if layer.out_features == d_model][-1:]


def is_matrix(weight: torch.Tensor) -> bool:
    return weight.ndim == 2 and min(weight.shape) > 1


def embedding_std(config: Config) -> float:
    return 1.0 if config.arch.init == "fan_in" and not config.arch.tie_embeddings else GPT2_STD


@torch.no_grad()
def initialise(model: nn.Module, config: Config) -> None:
    """Draws every matrix and zeroes the biases. Norm gains and a variant's other parameters stay as they were built."""
    branches = [module for name, module in model.named_modules() if name.endswith((".attention", ".ffn"))]
    outputs = {id(layer.weight) for branch in branches for layer in output_layers(branch, config.model.d_model)}
    linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
    drawn = {id(layer.weight) for layer in linears}
    for name, weight in model.named_parameters():
        if not name.startswith("blocks.") and weight.ndim == 2:
            std = GPT2_STD if name == "head.weight" else embedding_std(config)
        elif id(weight) in drawn or is_matrix(weight):
            std = GPT2_STD if config.arch.init == "gpt2" else 1 / math.sqrt(2 * weight.shape[1])
            std /= math.sqrt(2 * config.model.n_layers) if id(weight) in outputs else 1
        else:
            continue
        generator = torch.Generator().manual_seed(derive_seed(config.seed, name))
        weight.copy_(torch.randn(weight.shape, generator=generator, device="cpu") * std)
    for layer in linears:
        if layer.bias is not None:
            layer.bias.zero_()
