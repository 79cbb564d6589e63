"""How a registered part is built for its place in a model."""

import warnings
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from mini_transformer.config.schema import FFNConfig, editable
from mini_transformer.errors import InputError, VariantError
from mini_transformer.model.shape import ModelShape, building
from mini_transformer.variants.imports import located
from mini_transformer.variants.registry import Classes, is_built_in, kind_and_name, title
from mini_transformer.variants.seeding import seeded
from mini_transformer.variants.signature import RECIPE, SUPPLIED, Builder, Signature

ARGUMENTS = {"ffn": "d_model, hidden, bias", "norm": "width", "attention": "d_model, n_heads"}
FFN_ADVICE = "Give any further argument as ffn.options.NAME, and set ffn.multiple_of if it takes only some widths."


@dataclass
class Site:
    """A place in a model. It serves one kind of part, and `classes` are those of that kind."""

    classes: Classes
    config: FFNConfig
    shape: ModelShape
    bias: bool
    layer: int = 0

    def __post_init__(self) -> None:
        self.d_model, self.n_layers, self.vocab_size = self.shape.d_model, self.shape.n_layers, self.shape.vocab_size

    @property
    def all_built_in(self) -> bool:
        return all(map(is_built_in, self.classes))

    def arguments(self, name: str, hidden: int) -> tuple[list[Any], dict[str, Any]]:
        """Only an FFN has a hidden width."""
        kind, builder = kind_and_name(name)[0], self.classes[name]
        if kind != "ffn":
            return [self.d_model] if kind == "norm" else [self.d_model, self.shape.n_heads], {}
        if not (signature := Signature(builder)).takes_widths:
            raise self.refusal(name, f"The first two arguments of ffn={name} must be d_model and the hidden width.")
        offered = vars(self) | {"site": self, "config": editable(self.config)}
        keywords = {key: offered[key] for key in SUPPLIED if signature.names(key)}
        keywords |= {key: deepcopy(value) for key, value in self.config.options.items() if signature.takes_option(key)}
        build = partial(builder, self.d_model, hidden, **keywords)
        positional, named = signature.bias_arguments(self.bias, partial(_try_third_argument, build))
        if any(parameter.name in keywords for parameter in signature.positional[2:3]):
            positional = []
        return [self.d_model, hidden, *positional], named | keywords

    def build(self, name: str, hidden: int) -> nn.Module:
        positional, keywords = self.arguments(name, hidden)
        try:
            with building(self.shape):
                module = self.classes[name](*positional, **keywords)
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            if kind_and_name(name)[0] != "ffn":
                raise self.refusal(name, f"Cannot build {title(name)} from {positional}: {located(error)}.") from error
            given = f"d_model={self.d_model}, hidden={hidden} and bias={self.bias}"
            raise self.refusal(name, f"Cannot build ffn={name} with {given}: {located(error)}. {FFN_ADVICE}") from error
        if not isinstance(module, nn.Module):
            raise VariantError(f"{title(name)} must give a torch module, and gave a {type(module).__name__}.")
        for tensor in (*module.parameters(), *module.buffers()):
            if tensor.dtype in (torch.bfloat16, torch.float16):  # an update would be rounded away; autocast casts it
                tensor.data = tensor.data.float()
        return module

    def refusal(self, name: str, cause: str) -> VariantError:
        """For a class, it shows the function that would adapt it."""
        builder = self.classes[name]
        if is_built_in(name) or not isinstance(builder, type):
            return VariantError(cause)
        kind, bare_name = kind_and_name(name)
        recipe = RECIPE.format(kind=kind, name=bare_name, arguments=ARGUMENTS[kind], builder=builder.__name__)
        return VariantError(f"{cause} {recipe}")

    def build_on_meta(self, name: str, hidden: int) -> nn.Module:
        """For counting. A variant that reads a tensor's values while it is built gets the CPU."""
        try:
            with torch.device("meta"):
                return self.build(name, hidden)
        except VariantError:
            with torch.device("cpu"), torch.random.fork_rng(devices=[]):
                return self.build(name, hidden)


def _try_third_argument(build: Builder, value: bool) -> nn.Module | None:
    for device in "meta", "cpu":
        with suppress(Exception), warnings.catch_warnings(action="ignore"), seeded(0, "trial"), torch.device(device):
            return build(value)
    return None
