"""What has been registered by name, and how an FFN is built."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from mini_transformer.config.schema import FFNConfig, editable
from mini_transformer.errors import InputError, VariantError
from mini_transformer.model.ffn import DENSE_FFNS
from mini_transformer.model.moe import MixtureOfExperts
from mini_transformer.variants.imports import located
from mini_transformer.variants.seeding import seeded
from mini_transformer.variants.signature import RECIPE, SUPPLIED, Builder, Signature

Variant = TypeVar("Variant", bound=Callable[..., object])
Classes = dict[str, Any]  # an FFN by its name, and anything else by "KIND:NAME"
BUILT_IN_FFNS: Classes = {**DENSE_FFNS, "moe": MixtureOfExperts}
REGISTRY: Classes = dict(BUILT_IN_FFNS)


BUILT_IN_SCORES = ("loss", "int8", "int4", "sparsity", "perplexity", "bits_per_byte", "tokens_per_second")


class Scorer(NamedTuple):
    function: Callable[[Any], object]  # from a loaded run to a number
    higher_is_better: bool | None = None  # None: it was not said


def register_ffn(name: str) -> Callable[[Variant], Variant]:
    """Decorates a class or a function, so that `ffn=NAME` calls it with `(d_model, hidden, bias)` to get a module."""
    if not isinstance(name, str):
        raise InputError('register_ffn needs a name: write @register_ffn("my_ffn").')

    def register(builder: Variant) -> Variant:
        if is_built_in(name):
            raise InputError(f"'{name}' is a built-in FFN. Register yours under another name.")
        if isinstance(builder, nn.Module) or not callable(builder):
            raise InputError(f"ffn={name} must be a class or a function, since every layer builds its own module.")
        REGISTRY[name] = builder
        return builder

    return register


def register_score(name: str, higher_is_better: bool | None = None) -> Callable[[Variant], Variant]:
    """Decorates a function from a loaded run to a number, for `study.scores`, `study.metric` and `evaluate`."""
    if not isinstance(name, str):
        raise InputError('register_score needs a name: write @register_score("accuracy").')
    if name in BUILT_IN_SCORES:
        raise InputError(f"'{name}' is a built-in score. Register yours under another name.")

    def register(function: Variant) -> Variant:
        REGISTRY[f"score:{name}"] = Scorer(function, higher_is_better)
        return function

    return register


def of_kind(kind: str, keys: Iterable[str]) -> list[str]:
    """The names among these keys of the registry, for a kind such as `ffn` or `score`."""
    parts = (key.partition(":") if ":" in key else ("ffn", "", key) for key in keys)
    return [name for its_kind, _, name in parts if its_kind == kind]


def is_built_in(name: str) -> bool:
    return name in BUILT_IN_FFNS


def names_in_use(config: FFNConfig) -> list[str]:
    names = list(dict.fromkeys(config.layers or [config.name]))
    if "moe" in names:
        names.append(str(config.options.get("expert", config.expert)))
    return names


def is_control(name: str) -> bool:
    return name in ("linear", "none")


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
        builder, signature = self.classes[name], Signature(self.classes[name])
        if not signature.takes_widths:
            raise self.refusal(name, f"The first two arguments of ffn={name} must be d_model and the hidden width.")
        offered = vars(self) | {"site": self, "config": editable(self.config)}
        keywords = {key: offered[key] for key in SUPPLIED if signature.names(key)}
        keywords |= {key: deepcopy(value) for key, value in self.config.options.items() if signature.takes_option(key)}
        build = partial(builder, self.d_model, hidden, **keywords)
        positional, named = signature.bias_arguments(self.bias, partial(_try_third_argument, build))
        if any(parameter.name in keywords for parameter in signature.positional[2:3]):
            positional = []
        try:
            module = build(*positional, **named | keywords)
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            raise self.refusal(
                name,
                f"Cannot build ffn={name} with d_model={self.d_model}, hidden={hidden} and bias={self.bias}: "
                f"{located(error)}. Give any further argument as ffn.options.NAME, and set ffn.multiple_of if it "
                "takes only some widths.",
            ) from error
        if not isinstance(module, nn.Module):
            raise VariantError(f"ffn={name} must give a torch module, and gave a {type(module).__name__}.")
        for tensor in (*module.parameters(), *module.buffers()):
            if tensor.dtype in (torch.bfloat16, torch.float16):  # an update would be rounded away; autocast casts it
                tensor.data = tensor.data.float()
        return module

    def refusal(self, name: str, cause: str) -> VariantError:
        """For a class, it shows the function that would adapt it."""
        builder = self.classes[name]
        if is_built_in(name) or not isinstance(builder, type):
            return VariantError(cause)
        return VariantError(f"{cause} {RECIPE.format(name=name, builder=builder.__name__)}")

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
