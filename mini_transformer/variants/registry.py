"""FFN variants by name, and how one is built."""

import inspect
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import nn

from mini_transformer.config.schema import FFNConfig, editable
from mini_transformer.errors import InputError, VariantError
from mini_transformer.model.ffn import DENSE_FFNS
from mini_transformer.model.moe import MixtureOfExperts
from mini_transformer.variants.imports import located

Variant = TypeVar("Variant", bound=type[nn.Module])
Classes = dict[str, type[nn.Module]]
VARIANTS: Classes = {**DENSE_FFNS, "moe": MixtureOfExperts}
# What the model passes to an `__init__` that names it.
SUPPLIED = ("config", "layer", "n_layers", "vocab_size", "site")


def register_ffn(name: str) -> Callable[[Variant], Variant]:
    """Class decorator that makes `ffn=NAME` build `cls(d_model, hidden, bias)`."""
    if not isinstance(name, str):
        raise InputError('register_ffn needs a name: write @register_ffn("my_ffn").')

    def register(cls: Variant) -> Variant:
        if is_built_in(name):
            raise InputError(f"'{name}' is a built-in FFN. Register {cls.__name__} under another name.")
        VARIANTS[name] = cls
        return cls

    return register


def is_built_in(name: str) -> bool:
    return name in VARIANTS and VARIANTS[name].__module__.startswith("mini_transformer.")


def names_in_use(config: FFNConfig) -> list[str]:
    names = list(dict.fromkeys(config.layers or [config.name]))
    if "moe" in names:
        names.append(str(config.options.get("expert", config.expert)))
    return names


def is_control(name: str) -> bool:
    return name in ("linear", "none")


def arguments(cls: type[nn.Module]) -> list[str]:
    """What `__init__` takes by name after (d_model, hidden, bias). "**" stands for any other name."""
    given = list(inspect.signature(cls.__init__).parameters.values())
    positional = [p for p in given if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    named = [p.name for p in [*positional[4:], *(p for p in given if p.kind is p.KEYWORD_ONLY)]]
    if any(p.kind is p.VAR_KEYWORD for p in given):
        named.append("**")
    return named


def takes_option(cls: type[nn.Module], option: str) -> bool:
    return option not in SUPPLIED and bool({option, "**"} & set(arguments(cls)))


@dataclass
class Site:
    """The place in a model that an FFN is built for."""

    classes: Classes
    config: FFNConfig
    d_model: int
    bias: bool
    layer: int
    n_layers: int
    vocab_size: int

    @property
    def all_built_in(self) -> bool:
        return all(map(is_built_in, self.classes))

    def build(self, name: str, hidden: int) -> nn.Module:
        cls = self.classes[name]
        offered = vars(self) | {"site": self, "config": editable(self.config)}
        supplied = {key: offered[key] for key in SUPPLIED if key in arguments(cls)}
        options = {key: deepcopy(value) for key, value in self.config.options.items() if takes_option(cls, key)}
        try:
            return cls(self.d_model, hidden, self.bias, **supplied, **options)
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            raise VariantError(
                f"Cannot build ffn={name} with d_model={self.d_model}, hidden={hidden} and bias={self.bias}: "
                f"{located(error)}. If it takes only some widths, set ffn.multiple_of."
            ) from error

    def build_on_meta(self, name: str, hidden: int) -> nn.Module:
        """For counting. A variant that reads a tensor's values while it is built gets the CPU."""
        try:
            with torch.device("meta"):
                return self.build(name, hidden)
        except VariantError:
            with torch.device("cpu"), torch.random.fork_rng(devices=[]):
                return self.build(name, hidden)
