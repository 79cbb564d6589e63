"""The FFN width at which a variant costs what a plain FFN does, found by counting its real parameters."""

from bisect import bisect_left
from functools import cache

import torch
from torch import nn

from mini_transformer.config.schema import Config
from mini_transformer.model.moe import MixtureOfExperts
from mini_transformer.model.registry import build_ffn

TOLERANCE = 0.01


def count(module: nn.Module, min_dims: int = 0, active: bool = False) -> int:
    """Parameters with at least `min_dims` dimensions; with `active`, only those that one token uses."""
    total = sum(p.numel() for p in module.parameters() if p.ndim >= min_dims)
    for inner in module.modules() if active else ():
        if isinstance(inner, MixtureOfExperts):
            total -= (len(inner.experts) - inner.top_k) * count(inner.experts[0], min_dims)
    return total


def flops(module: nn.Module) -> int:
    """Forward FLOPs for one token: a multiply and an add for each matrix entry that it meets."""
    return 2 * count(module, min_dims=2, active=True)


def plain_params(config: Config, ratio: float) -> int:
    d_model = config.model.d_model
    hidden = max(round(ratio * d_model), 1)
    return 2 * d_model * hidden + (hidden + d_model) * config.ffn_bias


def hidden_widths(config: Config) -> list[int]:
    """The FFN's width in each layer."""
    by_ratio = {ratio: _width(config, ratio) for ratio in set(config.ratios)}
    return [by_ratio[ratio] for ratio in config.ratios]


def _width(config: Config, ratio: float) -> int:
    ffn, d_model = config.ffn, config.model.d_model
    plain = max(round(ratio * d_model), 1)
    if ffn.name == "none":
        return 0
    if ffn.hidden:
        return ffn.hidden
    if ffn.match == "none":
        multiple = ffn.multiple_of or 1
        return max(round(plain / multiple), 1) * multiple
    if ffn.match == "flops":
        return fit_width(config, 4 * d_model * plain, by_flops=True)
    return fit_width(config, plain_params(config, ratio) * (config.model.n_layers if ffn.shared else 1))


def fit_width(config: Config, target: int, by_flops: bool = False) -> int:
    """The width at which one FFN comes nearest to `target` parameters, or FLOPs."""

    @cache
    def excess(hidden: int) -> int:
        with torch.device("meta"):
            ffn = build_ffn(config, hidden)
        return (flops(ffn) if by_flops else count(ffn)) - target

    def nearest(multiple: int) -> int:
        top = 64 * multiple
        while excess(top) < 0 and top < target:
            top *= 2
        widths = range(multiple, top + 1, multiple)
        above = bisect_left(widths, 0, key=excess)
        return min(widths[max(above - 1, 0) : above + 1], key=lambda hidden: abs(excess(hidden)))

    if config.ffn.multiple_of:
        return nearest(config.ffn.multiple_of)
    finest = nearest(1)
    if excess(finest) == 0:
        return finest
    return next((h for h in map(nearest, (64, 8)) if abs(excess(h)) <= TOLERANCE * target), finest)
