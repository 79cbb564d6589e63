"""Which of a variant's parameters gets which argument.

The first two get `d_model` and `hidden`. `bias` goes only to a parameter that means it.
"""

import inspect
import re
from collections.abc import Callable
from inspect import Parameter

from torch import nn

Builder = Callable[..., nn.Module]  # a class, or a function that returns a module
# What the model passes to a variant that names it.
SUPPLIED = ("config", "layer", "n_layers", "vocab_size", "site")
BIAS_NAMES = ("bias", "biases", "use_bias", "has_bias", "with_bias", "add_bias", "mlp_bias", "ffn_bias")
# Words in the name of a parameter that is plainly neither a width nor a switch for biases.
OTHER_MEANINGS = {"dropout", "drop", "pdrop", "act", "activation", "eps", "config", "cfg", "idx", "device", "dtype"}
MULTIPLES = {"mult", "multiplier", "ratio", "factor", "expansion", "expand"}

RECIPE = """To pass the arguments yourself, register a function:

    @register_{kind}("{name}")
    def build({arguments}):
        return {builder}(...)"""


def _words(parameter: Parameter) -> set[str]:
    return set(re.findall("[a-z]+", parameter.name.lower()))


class Signature:
    def __init__(self, builder: Builder) -> None:
        if isinstance(builder, type):
            parameters = list(inspect.signature(builder.__init__).parameters.values())[1:]  # type: ignore[misc]
        else:
            parameters = list(inspect.signature(builder).parameters.values())
        kinds = {parameter.kind for parameter in parameters}
        self.any_positional, self.any_keyword = Parameter.VAR_POSITIONAL in kinds, Parameter.VAR_KEYWORD in kinds
        self.positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self.further = [*self.positional[2:], *(p for p in parameters if p.kind is p.KEYWORD_ONLY)]

    @property
    def options(self) -> list[str]:
        return [p.name for p in self.further if p.name not in SUPPLIED and p is not self.named_bias]

    def takes_option(self, name: str) -> bool:
        return name in self.options or (self.any_keyword and name not in SUPPLIED)

    def names(self, name: str) -> bool:
        return any(parameter.name == name for parameter in self.further)

    @property
    def takes_widths(self) -> bool:
        if len(self.positional) < 2:
            return self.any_positional
        second = self.positional[1]
        is_a_rate = isinstance(second.default, float) and second.default < 1
        is_something_else = is_a_rate or isinstance(second.default, bool | str) or second.name in BIAS_NAMES
        return not (is_something_else or _words(second) & OTHER_MEANINGS)

    @property
    def multiple(self) -> str | None:
        """The second parameter, if it is a multiple of `d_model` and not a width."""
        return next((p.name for p in self.positional[1:2] if _words(p) & MULTIPLES), None)

    @property
    def named_bias(self) -> Parameter | None:
        return next((parameter for parameter in self.further if parameter.name in BIAS_NAMES), None)

    def bias_arguments(self, bias: bool, build_with: Callable[[bool], nn.Module | None]) -> tuple[list[bool], dict]:
        """The positional and the keyword arguments. `build_with` tries a third argument, and gives None on an error."""
        third = self.positional[2] if len(self.positional) > 2 else None
        if self.named_bias is not None:
            return ([bias], {}) if self.named_bias is third else ([], {self.named_bias.name: bias})
        if third is not None:
            return [bias] if _switches_biases(third, build_with) else [], {}
        if self.any_positional:
            return [bias], {}
        return [], {"bias": bias} if self.any_keyword else {}


def _switches_biases(third: Parameter, build_with: Callable[[bool], nn.Module | None]) -> bool:
    """Its name does not say, so the variant is built both ways."""
    is_required = third.default is Parameter.empty
    may_be_a_switch = is_required or third.default is None or isinstance(third.default, bool)
    if third.name in SUPPLIED or _words(third) & OTHER_MEANINGS or not may_be_a_switch:
        return False
    without, with_it = _layout(build_with(False)), _layout(build_with(True))
    if without == with_it:  # it is ignored, and a required one must be given something
        return is_required
    added = [name.rpartition(".")[2] for name, _ in with_it - without]
    return bool(without) and without < with_it and all("bias" in name or name.startswith("b") for name in added)


def _layout(module: nn.Module | None) -> set[tuple[str, tuple[int, ...]]]:
    return set() if module is None else {(name, tuple(weight.shape)) for name, weight in module.named_parameters()}
