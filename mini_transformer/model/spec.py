"""A config, resolved to a spec for each block: which FFN, how wide, and what its tensors do."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import nn

from mini_transformer.config.schema import Config
from mini_transformer.model import trial
from mini_transformer.model.registry import Site, arguments
from mini_transformer.model.trial import Traced
from mini_transformer.model.variants import Variants

TOLERANCE = 0.01


@dataclass
class BlockSpec:
    site: Site
    ffn: str
    hidden: int
    traced: Traced

    def build(self) -> nn.Module:
        sketching = torch.get_default_device().type == "meta"
        return self.site.sketch(self.ffn, self.hidden) if sketching else self.site.build(self.ffn, self.hidden)


def block_specs(
    config: Config, vocab_size: int, variants: Variants, widths: list[int] | None = None
) -> list[BlockSpec]:
    """`widths` are those of a stored run, which stand even if its variant would now be matched otherwise."""
    ffn, model = config.ffn, config.model
    variants.require_options(ffn)
    by_layer = any("layer" in arguments(cls) for cls in variants.classes.values())
    specs, known = [], dict[object, BlockSpec]()
    with variants.blame():
        for layer, (name, ratio) in enumerate(zip(ffn.layers or [ffn.name] * model.n_layers, config.ratios)):
            site = Site(variants.classes, ffn, model.d_model, config.ffn_bias, layer, model.n_layers, vocab_size)
            key = name, ratio, layer if by_layer and not ffn.shared else 0
            if key not in known:
                hidden = widths[layer] if widths else _width(config, site, name, ratio)
                known[key] = BlockSpec(site, name, hidden, trial.trace(site, name, hidden, model.context))
            specs.append(replace(known[key], site=site))
    return specs


def plain_width(config: Config, ratio: float) -> int:
    return max(round(ratio * config.model.d_model), 1)


def plain_cost(config: Config, ratio: float) -> int:
    """The parameters of a plain FFN; with ffn.match=flops, its FLOPs."""
    d_model, hidden = config.model.d_model, plain_width(config, ratio)
    return (
        4 * d_model * hidden
        if config.ffn.match == "flops"
        else 2 * d_model * hidden + (hidden + d_model) * config.ffn_bias
    )


def _width(config: Config, site: Site, name: str, ratio: float) -> int:
    ffn = config.ffn
    if name == "none":
        return 0
    if ffn.hidden:
        return ffn.hidden
    if ffn.match == "none":
        multiple = ffn.multiple_of or 1
        return max(round(plain_width(config, ratio) / multiple), 1) * multiple
    if ffn.match == "flops":
        return fit_width(
            lambda hidden: trial.flops(site, name, hidden, config.model.context),
            plain_cost(config, ratio),
            ffn.multiple_of,
        )
    return fit_parameters(site, name, plain_cost(config, ratio) * (site.n_layers if ffn.shared else 1))


def fit_parameters(site: Site, name: str, target: int) -> int:
    return fit_width(lambda hidden: trial.count(site.sketch(name, hidden)), target, site.config.multiple_of)


def fit_width(cost: Callable[[int], int], target: int, multiple_of: int | None) -> int:
    """The width whose cost comes nearest to `target`: the roundest that is within TOLERANCE."""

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
    return next((h for h in map(nearest, (64, 8)) if abs(excess(h)) <= TOLERANCE * target), finest)
