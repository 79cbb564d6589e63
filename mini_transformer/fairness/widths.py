"""Matches each FFN's width, by trial passes that also give its cost and the uses of its tensors."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mini_transformer.config.schema import Config
from mini_transformer.errors import InputError, VariantError
from mini_transformer.fairness.trace import FlopCounter, Tracer, Use
from mini_transformer.isolation import seeded
from mini_transformer.model.caller import Caller
from mini_transformer.model.ffn import DENSE_FFNS, NoFFN
from mini_transformer.model.shape import ModelShape
from mini_transformer.plugins.lookup import Variants
from mini_transformer.plugins.registry import is_built_in, key_of, title
from mini_transformer.plugins.site import Signature, Site

T = TypeVar("T")
TOKENS = 1024  # enough to reach most experts
MAX_REAL_PARAMETERS = 20_000_000  # a larger FFN is tried on the meta device, if it allows that
TOLERANCE = 0.01
ROUND_WIDTH, MAX_PADDING = 8, 2048


@dataclass
class Traced:
    uses: dict[str, Use]
    flops: int  # of the forward pass, for one token
    idle: int  # parameters that one token does not meet
    free: list[str]  # matrices that are used, and have no FLOPs counted


def count_parameters(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _trial_pass(
    site: Site, name: str, hidden: int, context: int, attempt: Callable[[nn.Module, Tensor, Tensor], T]
) -> T:
    """A variant gets real values where that is cheap, since it may branch on them or keep what it computes."""
    on_meta = site.build_on_meta(name, hidden)
    length = min(context, 2 * TOKENS)
    treats_tokens_alike = site.classes[name] in DENSE_FFNS.values()
    shape = (2, 3) if treats_tokens_alike else (max(TOKENS // length, 2), length)
    with seeded(0, "trial"), torch.no_grad():
        if count_parameters(on_meta) > MAX_REAL_PARAMETERS:
            with suppress(RuntimeError, NotImplementedError), torch.device("meta"):
                return attempt(on_meta, torch.empty(*shape, site.d_model), torch.empty(shape, dtype=torch.long))
        with torch.device("cpu"):
            ffn = site.build(name, hidden)
            for weight in ffn.parameters():
                if weight.requires_grad and weight.ndim > 1:
                    weight.normal_(0, site.d_model**-0.5)
            return attempt(ffn, torch.randn(*shape, site.d_model), torch.randint(site.vocab_size, shape))


def _flops(ffn: nn.Module, x: Tensor, tokens: Tensor) -> int:
    with FlopCounter() as counter, torch.enable_grad():
        Caller(ffn).forward(ffn, x, tokens)
    return round(counter.total / tokens.numel())


def trace_part(site: Site, name: str, hidden: int, context: int) -> Traced:
    def attempt(ffn: nn.Module, x: Tensor, tokens: Tensor) -> Traced:
        call, as_built = Caller(ffn), _stored_shapes(ffn)
        with Tracer(ffn, x, tokens) as whole:
            output, returned = call.forward(ffn, x, tokens)
            _require_output(site, name, output, x)
            _require_penalty(name, returned, "as the second value of forward")
            _require_penalty(name, call.penalty(ffn, x, tokens), "from penalty")
        if resized := sorted(dict(_stored_shapes(ffn) - as_built)):
            raise VariantError(
                f"{title(name)} builds or resizes `{resized[0]}` as it runs, so its saved weights would not load. "
                "Register that buffer with persistent=False. A parameter must be made in __init__."
            )
        if name.startswith("norm:") and (call.has_penalty or isinstance(returned, Tensor)):
            raise VariantError(f"{title(name)} has a penalty, which only an FFN or an attention may add to the loss.")
        idle = 0
        with suppress(Exception), Tracer(ffn, x, tokens) as single:  # it may need a longer input
            call.forward(ffn, x[:1, :1], tokens[:1, :1])
            idle = count_parameters(ffn) - single.active()
        uses = whole.uses(output)
        return Traced(uses, _flops(ffn, x, tokens), idle, whole.free_matrices(uses))

    return _trial_pass(site, name, hidden, context, attempt)


def _stored_shapes(module: nn.Module) -> set[tuple[str, torch.Size]]:
    return {(name, value.shape) for name, value in module.state_dict().items() if isinstance(value, Tensor)}


def _describe(value: object) -> str:
    return f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"


def _require_output(site: Site, name: str, output: object, x: Tensor) -> None:
    if not isinstance(output, Tensor) or output.shape != x.shape:
        wanted = f"a tensor of its input's shape, {tuple(x.shape)}"
        raise site.refusal(name, f"{title(name)} must return {wanted}, not {_describe(output)}.")


def _require_penalty(name: str, penalty: object, where: str) -> None:
    if not (penalty.numel() == 1 if isinstance(penalty, Tensor) else isinstance(penalty, int | float)):
        raise VariantError(
            f"{title(name)} returns {_describe(penalty)} {where}. A penalty must be one number, to add to the loss."
        )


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


def own_part_specs(config: Config, shape: ModelShape, variants: Variants) -> dict[str, list[PartSpec]]:
    """Traces the user's own norm and attention, with a spec for each layer. The built-in ones need no trace."""
    specs: dict[str, list[PartSpec]] = {}
    for kind, layers in ("norm", shape.n_layers + 1), ("attention", shape.n_layers):
        if is_built_in(key := key_of(kind, config)):
            continue
        first, *later = (site_of(kind, config, shape, variants, layer) for layer in range(layers))
        depends_on_layer = "layer" in Signature(variants.classes[key], kind).names
        specs[kind] = [spec := _spec(first, key, 0, shape.context)]
        for site in later:
            specs[kind].append(_spec(site, key, 0, shape.context) if depends_on_layer else replace(spec, site=site))
    return specs


def block_specs(
    config: Config, shape: ModelShape, variants: Variants, widths: list[int] | None = None
) -> list[PartSpec]:
    """`widths` are those of a stored run, which stand even if its variant would now be matched otherwise."""
    ffn, model = config.ffn, config.model
    variants.require_options(config)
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
    return PartSpec(site, name, hidden, trace_part(site, name, hidden, context))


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
    """Finds the width at which an FFN costs what a plain one does. A Macaron block's two share that cost."""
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
        flops_at = partial(_trial_pass, site, name, context=config.model.context, attempt=_flops)
        return fit_width(flops_at, target, multiple_of)
    if ffn.shared:
        target *= site.n_layers * config.ffns_per_layer
    return fit_parameters(site, name, target, multiple_of)


def fit_parameters(site: Site, name: str, target: int, multiple_of: int | None) -> int:
    return fit_width(lambda hidden: count_parameters(site.build_on_meta(name, hidden)), target, multiple_of)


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
        return _unpadded(excess, nearest(multiple_of), multiple_of)
    if excess(best := nearest(1)) != 0:
        best = next((hidden for hidden in map(nearest, (64, 8)) if abs(excess(hidden)) <= TOLERANCE * target), best)
    return _unpadded(excess, best, 1)


def _unpadded(cost: Callable[[int], int], hidden: int, step: int) -> int:
    """An FFN that pads its width costs the same at several. It gets the widest, at which it uses all its units."""
    widths = range(step, hidden + MAX_PADDING * step, step)
    if cost(hidden + step) != cost(hidden) or cost(widths[-1]) == cost(hidden):  # the latter ignores its width
        return hidden
    alike = widths[bisect_left(widths, cost(hidden), key=cost) : bisect_right(widths, cost(hidden), key=cost)]
    rounds_down = step == 1 and alike[0] % len(alike) == 0
    return alike[0] if rounds_down else alike[-1]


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
