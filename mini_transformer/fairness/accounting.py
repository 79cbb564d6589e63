"""Where a model's parameters and FLOPs are."""

import re
from collections import Counter
from dataclasses import dataclass

import torch

from mini_transformer.config.schema import Config, FFNConfig
from mini_transformer.console import say, show_table
from mini_transformer.fairness.build import GPT
from mini_transformer.fairness.roles import Role
from mini_transformer.fairness.widths import plain_cost
from mini_transformer.model.caller import has_own_init
from mini_transformer.variants.lookup import Variants, find_variants


@dataclass
class Sizes:
    """The fields have the names that they have in result.json."""

    params: dict[str, int]
    flops: dict[str, int]  # of the forward pass, for one token
    ffn_hidden: int | list[int]
    ffn_share: float
    ffn_share_non_embedding: float
    ffn_match_error: float  # against a plain FFN of the same ratio in each layer; in FLOPs with ffn.match=flops


def build_on_meta(config: Config, vocab_size: int, variants: Variants | None = None) -> GPT:
    """A model whose tensors take no memory, so that one of any size can be counted."""
    variants = variants or find_variants(config)
    with torch.device("meta"):
        return GPT(config, vocab_size, variants)


def measure(config: Config, vocab_size: int, variants: Variants | None = None) -> Sizes:
    return sizes_of(build_on_meta(config, vocab_size, variants))


def sizes_of(model: GPT) -> Sizes:
    config, shape = model.config, model.config.model
    params = dict.fromkeys(("embedding", "attention", "ffn", "norm"), 0)
    for name, weight in model.named_parameters():
        params[model.roles[name].part] += weight.numel()
    total = sum(params.values())
    idle = sum({ffn.module: ffn.spec.traced.idle for ffn in model.ffns}.values())  # a shared FFN counts once
    params = {"total": total, "non_embedding": total - params["embedding"], "active": total - idle, **params}
    work = {
        # Four projections; then scores and mixing, over the whole context as the usual MFU formula has them.
        "attention": shape.n_layers * (8 * shape.d_model**2 + 4 * shape.context * shape.d_model),
        "ffn": sum(ffn.spec.traced.flops for ffn in model.ffns),
        "embedding": 2 * shape.d_model * model.tokens.num_embeddings,
    }
    for kind, spec in model.own_specs.items():
        if spec.traced.flops or kind in work:
            work[kind] = spec.traced.flops * sum(part.spec.name == spec.name for part in model.parts)
    cost = work["ffn"] if config.ffn.match == "flops" else params["ffn"]
    return Sizes(
        params=params,
        flops={"total": sum(work.values()), **work},
        ffn_hidden=model.widths[0] if len(set(model.widths)) == 1 else model.widths,
        ffn_share=params["ffn"] / total,
        ffn_share_non_embedding=params["ffn"] / params["non_embedding"],
        ffn_match_error=cost / sum(plain_cost(config, ratio) for ratio in config.ratios) - 1,
    )


def show_roles(model: GPT) -> None:
    """Tensors that differ only in their layer, or in their expert, share a row."""
    rows: Counter[tuple[str, ...]] = Counter()
    for name, weight in model.named_parameters():
        own = model.config.ffn.init == "own" and model.roles[name].part == "ffn"
        shape = " x ".join(map(str, weight.shape))
        rows[re.sub(r"(blocks|experts)\.\d+", r"\1.*", name), shape, *_role_cells(model.roles[name], own)] += 1
    header = "Tensor", "Shape", "Role", "Fan-in", "Initial sd", "Optimiser", "LR multiple", "Count"
    show_table(header, [(*row, str(count)) for row, count in rows.items()])
    for spec in model.own_specs.values():
        say(f"In {spec.title}, a tensor is drawn like that only if its constructor gives it a plain random draw.")
    if names := own_init_names(model):
        say(f"After that draw, reset_parameters of {', '.join(names)} sets its own values.")


def _role_cells(role: Role, own_values: bool) -> tuple[str, ...]:
    kind = role.use.kind
    if role.use.output:
        kind = f"output {kind}"
    if role.use.parts > 1:
        kind += f" of {role.use.parts} parts"
    start = "its own" if role.std is None or own_values else f"{role.std:.3g}"
    lr = f"{role.lr:.3g}" if role.optimizer else ""
    return kind, str(role.use.fan_in or ""), start, role.optimizer or "", lr


def own_init_names(model: GPT) -> list[str]:
    return list(dict.fromkeys(part.spec.name for part in model.parts if has_own_init(part.module)))


def show_sizes(ffn: FFNConfig, sizes: Sizes) -> None:
    params = sizes.params
    labels = {
        "embedding": "Embedding and head",
        "attention": "Attention",
        "ffn": "FFN",
        "norm": "Norms",
        "total": "Total",
    }
    rows = [
        (label, f"{params[part]:,}", f"{params[part] / params['total']:.2%}", f"{sizes.flops.get(part, 0):,}")
        for part, label in labels.items()
    ]
    rows.append(("Non-embedding", f"{params['non_embedding']:,}", "", ""))
    if params["active"] != params["total"]:
        rows.append(("Active for a token", f"{params['active']:,}", "", ""))
    show_table(("Component", "Parameters", "Share", "Forward FLOPs/token"), rows)
    say(
        f"FFN {ffn.label}: width {sizes.ffn_hidden}, {sizes.ffn_share:.2%} of all parameters and "
        f"{sizes.ffn_share_non_embedding:.2%} of non-embedding. Matching error: {sizes.ffn_match_error:+.2%} "
        f"{'FLOPs' if ffn.match == 'flops' else 'parameters'} against a plain FFN of ratio {ffn.ratio}."
    )
