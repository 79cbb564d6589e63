"""A config, resolved to a spec for each part: which it is, how wide, and what its tensors do."""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import nn

from mini_transformer.config.schema import Config
from mini_transformer.errors import VariantError
from mini_transformer.fairness import trial
from mini_transformer.fairness.trial import Traced
from mini_transformer.model.shape import ModelShape
from mini_transformer.variants.lookup import Variants
from mini_transformer.variants.registry import is_built_in, key_of, title
from mini_transformer.variants.site import Signature, Site

TOLERANCE = 0.01
ROUND_WIDTH = 8


@dataclass
class PartSpec:
    site: Site
    name: str  # its key in the registry
    hidden: int
    traced: Traced

    @property
    def title(self) -> str:
        return title(self.name)

    def build(self) -> nn.Module:
        if torch.get_default_device().type == "meta":
            return self.site.build_on_meta(self.name, self.hidden)
        return self.site.build(self.name, self.hidden)


def site_of(kind: str, config: Config, shape: ModelShape, variants: Variants, layer: int = 0) -> Site:
    """The place of a norm or an attention."""
    key = key_of(kind, config)
    return Site({key: variants.classes[key]}, config.ffn, shape, shape.bias, layer, variants.earlier_call)


def own_part_specs(config: Config, shape: ModelShape, variants: Variants) -> dict[str, PartSpec]:
    """By kind, for a norm or an attention that is the user's. What the built-in ones do needs no trace."""
    own = [kind for kind in ("norm", "attention") if not is_built_in(key_of(kind, config))]
    return {kind: _spec(site_of(kind, config, shape, variants), key_of(kind, config), 0, shape.context) for kind in own}


def block_specs(
    config: Config, shape: ModelShape, variants: Variants, widths: list[int] | None = None
) -> list[PartSpec]:
    """`widths` are those of a stored run, which stand even if its variant would now be matched otherwise."""
    ffn, model = config.ffn, config.model
    variants.require_options(ffn)
    depends_on_layer = not ffn.shared and any("layer" in Signature(cls).names for cls in variants.ffns.values())
    names = ffn.layers or [ffn.name] * model.n_layers
    specs = []
    traced: dict[object, PartSpec] = {}  # layers that are alike are matched and traced once
    with variants.running():
        for layer, (name, ratio) in enumerate(zip(names, config.ratios)):
            site = Site(variants.ffns, ffn, shape, config.ffn_bias, layer, variants.earlier_call)
            key = name, ratio, depends_on_layer and layer
            if key not in traced and widths:
                traced[key] = _spec(site, name, widths[layer], model.context)
            elif key not in traced:
                traced[key] = _matched_spec(config, site, name, ratio)
            specs.append(replace(traced[key], site=site))
    return specs


def _spec(site: Site, name: str, hidden: int, context: int) -> PartSpec:
    return PartSpec(site, name, hidden, trial.trace(site, name, hidden, context))


def _matched_spec(config: Config, site: Site, name: str, ratio: float) -> PartSpec:
    """A variant that fails at odd widths, as one with a grouped product does, is tried again at rounder ones."""
    ffn = config.ffn
    multiple = Signature(site.classes[name]).multiple
    if multiple and (ffn.hidden or ffn.match == "none"):
        raise site.refusal(name, f"ffn={name} takes `{multiple}`, and not the width that this config would give it.")

    def attempt(multiple_of: int | None) -> PartSpec:
        hidden = _matched_width(config, site, name, ratio, multiple_of)
        if hidden == site.d_model and not (site.all_built_in or multiple):
            _spec(site, name, 2 * hidden, config.model.context)  # refused, if what it takes is its output's width
        return _spec(site, name, hidden, config.model.context)

    try:
        return attempt(ffn.multiple_of)
    except (VariantError, RuntimeError, AssertionError):
        if not (ffn.hidden or ffn.multiple_of or multiple or site.all_built_in):
            with suppress(Exception):
                return attempt(ROUND_WIDTH)
        raise


def plain_width(d_model: int, ratio: float) -> int:
    return max(round(ratio * d_model), 1)


def plain_cost(config: Config, ratio: float) -> int:
    """The parameters of a plain FFN; with ffn.match=flops, its FLOPs."""
    d_model = config.model.d_model
    hidden = plain_width(d_model, ratio)
    if config.ffn.match == "flops":
        return 4 * d_model * hidden
    biases = hidden + d_model if config.ffn_bias else 0
    return 2 * d_model * hidden + biases


def _matched_width(config: Config, site: Site, name: str, ratio: float, multiple_of: int | None) -> int:
    """Of one FFN. The two of a Macaron block share a plain FFN's cost."""
    ffn = config.ffn
    if name == "none":
        return 0
    if ffn.hidden:
        return ffn.hidden
    if ffn.match == "none":
        multiple = multiple_of or 1
        return max(round(plain_width(site.d_model, ratio) / config.ffns_per_layer / multiple), 1) * multiple
    target = plain_cost(config, ratio) // config.ffns_per_layer
    if ffn.match == "flops":
        return fit_width(lambda hidden: trial.flops(site, name, hidden, config.model.context), target, multiple_of)
    if ffn.shared:
        target *= site.n_layers * config.ffns_per_layer
    return fit_parameters(site, name, target, multiple_of)


def fit_parameters(site: Site, name: str, target: int, multiple_of: int | None) -> int:
    return fit_width(lambda hidden: trial.count(site.build_on_meta(name, hidden)), target, multiple_of)


def fit_width(cost: Callable[[int], int], target: int, multiple_of: int | None) -> int:
    """The width whose cost comes nearest to `target`. A rounder one is taken if it is within TOLERANCE."""

    @cache
    def excess(hidden: int) -> int:
        return cost(hidden) - target

    def nearest(multiple: int) -> int:
        top = 64 * multiple
        while excess(top) < 0 and top < target and excess(2 * top) > excess(top):
            top *= 2
        widths = range(multiple, top + 1, multiple)
        above = bisect_left(widths, 0, key=excess)
        return min(widths[max(above - 1, 0) : above + 1], key=lambda hidden: abs(excess(hidden)))

    if multiple_of:
        return nearest(multiple_of)
    finest = nearest(1)
    if excess(finest) == 0:
        return finest
    for hidden in map(nearest, (64, 8)):
        if abs(excess(hidden)) <= TOLERANCE * target:
            return hidden
    return finest
