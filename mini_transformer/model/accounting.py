"""Where a model's parameters and FLOPs are."""

from dataclasses import dataclass

import torch

from mini_transformer.config.schema import Config
from mini_transformer.console import say, show_table
from mini_transformer.model.gpt import GPT
from mini_transformer.model.widths import count, flops, plain_params


@dataclass
class Sizes:
    """The fields have the names that they have in result.json."""

    params: dict[str, int]
    flops: dict[str, int]  # of the forward pass, for one token
    ffn_hidden: int | list[int]
    ffn_share: float
    ffn_share_non_embedding: float
    ffn_match_error: float  # against a plain FFN of the same ratio in each layer; in FLOPs with ffn.match=flops


def measure(config: Config, vocab_size: int) -> Sizes:
    """Allocates nothing, so it serves a model of any size."""
    with torch.device("meta"):
        model = GPT(config, vocab_size)
    params = dict.fromkeys(("embedding", "attention", "ffn", "norm"), 0)
    marks = {".ffn.": "ffn", "norm.": "norm", ".attention.": "attention"}
    for name, weight in model.named_parameters():
        params[next((part for mark, part in marks.items() if mark in name), "embedding")] += weight.numel()
    total = sum(params.values())
    idle = count(model) - count(model, active=True)
    params = {"total": total, "non_embedding": total - params["embedding"], "active": total - idle, **params}

    d_model, context = config.model.d_model, config.model.context
    work = {
        # Scores and mixing are counted over the whole context, as the usual MFU formula does.
        "attention": sum(flops(block.attention) + 4 * context * d_model for block in model.blocks),
        "ffn": sum(flops(block.ffn) for block in model.blocks),
        "embedding": 2 * d_model * vocab_size,
    }
    if config.ffn.match == "flops":
        error = work["ffn"] / sum(4 * d_model * max(round(ratio * d_model), 1) for ratio in config.ratios) - 1
    else:
        error = params["ffn"] / sum(plain_params(config, ratio) for ratio in config.ratios) - 1
    return Sizes(
        params=params,
        flops={"total": sum(work.values()), **work},
        ffn_hidden=model.widths[0] if len(set(model.widths)) == 1 else model.widths,
        ffn_share=params["ffn"] / total,
        ffn_share_non_embedding=params["ffn"] / params["non_embedding"],
        ffn_match_error=error,
    )


def show_sizes(config: Config, sizes: Sizes) -> None:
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
        f"FFN {config.ffn.name}: width {sizes.ffn_hidden}, {sizes.ffn_share:.2%} of all parameters and "
        f"{sizes.ffn_share_non_embedding:.2%} of non-embedding. Matching error: {sizes.ffn_match_error:+.2%} "
        f"{'FLOPs' if config.ffn.match == 'flops' else 'parameters'} against a plain FFN of ratio {config.ffn.ratio}."
    )
