"""Builds a registered part for its place in a model.

Every kind of part gets its sizes by position, and all else by name. An argument that nothing fills is an error.
"""

import inspect
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from mini_transformer.config.schema import FFNConfig
from mini_transformer.errors import InputError, VariantError
from mini_transformer.isolation import without_memory
from mini_transformer.model.shape import ModelShape, building
from mini_transformer.plugins.imports import located
from mini_transformer.plugins.registry import Classes, is_built_in, kind_and_name, title

SIZES = {
    "ffn": ("d_model", "hidden"),
    "norm": ("width",),
    "attention": ("d_model", "n_heads"),
    "optimizer": ("parameters",),
}
BIAS_NAMES = ("bias", "biases", "use_bias", "has_bias", "with_bias", "add_bias", "mlp_bias", "ffn_bias")
SUPPLIED = (*BIAS_NAMES, "layer", "n_layers", "vocab_size", "config", "site")
NOT_SIZES = (*BIAS_NAMES, "layer", "n_layers", "eps", "epsilon")
SMALLEST_WIDTH = 8  # a smaller default is an axis, a power or a scale
EarlierCall = Literal["sizes", "bias third"] | None  # only for loading a run whose parts were not called by name
MULTIPLES = {"mult", "multiplier", "ratio", "factor", "expansion", "expand"}
FFN_ADVICE = "Give any further argument as ffn.options.NAME, and set ffn.multiple_of if it takes only some widths."
RECIPE = """To pass the arguments yourself, register a function:

    @register_{kind}("{name}")
    def build({sizes}, bias):
        return {builder}(...)"""


class Signature:
    """The parameters of a class or a function that builds a part."""

    def __init__(self, builder: Callable[..., nn.Module], kind: str = "ffn") -> None:
        if isinstance(builder, type):
            parameters = list(inspect.signature(builder.__init__).parameters.values())[1:]  # type: ignore[misc]
        else:
            parameters = list(inspect.signature(builder).parameters.values())
        plain = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.sizes = [p for p in plain if p.kind is not p.KEYWORD_ONLY][: len(SIZES[kind])]
        self.names = [p.name for p in plain if p not in self.sizes]
        self.required = [p.name for p in plain if p.name in self.names and p.default is p.empty]
        self.options = [name for name in self.names if name not in SUPPLIED]
        self.has_args = any(p.kind is p.VAR_POSITIONAL for p in parameters)
        self.has_kwargs = any(p.kind is p.VAR_KEYWORD for p in parameters)

    def takes_option(self, name: str) -> bool:
        return name in self.options or (self.has_kwargs and name not in SUPPLIED)

    @property
    def not_a_size(self) -> str | None:
        """A parameter that stands where a size goes, and whose name or default shows that it is something else."""
        for place, p in enumerate(self.sizes):
            is_a_rate = isinstance(p.default, float) and p.default < 1
            is_too_small = place == 0 and isinstance(p.default, int | float) and p.default < SMALLEST_WIDTH
            if is_a_rate or is_too_small or isinstance(p.default, bool | str) or p.name in NOT_SIZES:
                return p.name
        return None

    @property
    def multiple(self) -> str | None:
        """An FFN's second parameter, if it is a multiple of `d_model` and not a width."""
        return next((p.name for p in self.sizes[1:] if MULTIPLES & set(p.name.lower().split("_"))), None)


@dataclass
class Site:
    """A place in a model. It serves one kind of part, and `classes` are those of that kind."""

    classes: Classes
    config: FFNConfig
    shape: ModelShape
    bias: bool
    layer: int = 0
    earlier_call: EarlierCall = None

    def __post_init__(self) -> None:
        self.d_model, self.n_layers, self.vocab_size = self.shape.d_model, self.shape.n_layers, self.shape.vocab_size

    @property
    def all_built_in(self) -> bool:
        return all(map(is_built_in, self.classes))

    def arguments(self, key: str, hidden: int) -> tuple[list[Any], dict[str, Any]]:
        kind = kind_and_name(key)[0]
        signature = Signature(self.classes[key], kind)
        sizes = [self.d_model, hidden if kind == "ffn" else self.shape.n_heads][: len(SIZES[kind])]
        offered = {"layer": self.layer, "n_layers": self.n_layers, "vocab_size": self.vocab_size}
        keywords = {name: self.bias for name in signature.names if name in BIAS_NAMES}
        if kind == "ffn":  # its own settings go to **kwargs too
            offered |= {"config": deepcopy(self.config), "site": self}  # type: ignore[dict-item]
            if signature.has_kwargs and not keywords:
                keywords["bias"] = self.bias
            keywords |= {
                name: deepcopy(value) for name, value in self.config.options.items() if signature.takes_option(name)
            }
        keywords |= {name: value for name, value in offered.items() if name in signature.names}  # type: ignore[misc]
        if self.earlier_call is not None and not is_built_in(key):
            return self._as_it_was_called(kind, signature, sizes, keywords)
        if name := signature.not_a_size:
            raise self.refusal(key, f"{title(key)} has `{name}` where it is given its sizes, {', '.join(SIZES[kind])}.")
        if name := next((name for name in signature.required if name not in keywords), None):
            remedy = f"Set ffn.options.{name}, or give it a default" if kind == "ffn" else "Give it a default"
            raise self.refusal(key, f"Nothing fills `{name}` of {title(key)}. {remedy}. For biases, name it `bias`.")
        return sizes, keywords

    def _as_it_was_called(
        self, kind: str, signature: Signature, sizes: list[int], keywords: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """That run's norm or attention got only its sizes, and its FFN may have got the bias as a third argument."""
        if kind != "ffn":
            return sizes, {}
        takes_a_third = signature.names[0] not in keywords if signature.names else signature.has_args
        if self.earlier_call == "bias third" and takes_a_third and not set(signature.names) & set(BIAS_NAMES):
            return [*sizes, self.bias], {name: value for name, value in keywords.items() if name != "bias"}
        return sizes, keywords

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
        """Makes the error for a part that cannot be built. For a class, it shows a function that would adapt it."""
        builder = self.classes[name]
        if is_built_in(name) or not isinstance(builder, type):
            return VariantError(cause)
        kind, bare_name = kind_and_name(name)
        recipe = RECIPE.format(kind=kind, name=bare_name, sizes=", ".join(SIZES[kind]), builder=builder.__name__)
        return VariantError(f"{cause} {recipe}")

    def build_on_meta(self, name: str, hidden: int) -> nn.Module:
        """Builds it without memory, to be counted. A variant that reads values while it is built gets the CPU."""
        try:
            with without_memory():
                return self.build(name, hidden)
        except VariantError:
            with torch.device("cpu"), torch.random.fork_rng(devices=[]):
                return self.build(name, hidden)
