"""A residual block: attention, then the FFN, with norms before them, after them or on both sides."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from mini_transformer.config.schema import Config
from mini_transformer.errors import InputError
from mini_transformer.model.attention import Attention
from mini_transformer.model.ffn import NoFFN
from mini_transformer.model.norm import EPS, RMSNorm
from mini_transformer.model.registry import Caller
from mini_transformer.model.spec import BlockSpec


def make_norm(config: Config) -> nn.Module:
    width = config.model.d_model
    return RMSNorm(width) if config.arch.norm == "rmsnorm" else nn.LayerNorm(width, EPS, bias=config.arch.bias)


class Block(nn.Module):
    def __init__(self, config: Config, ffn: nn.Module) -> None:
        super().__init__()
        self.parallel, self.post_norm = config.arch.parallel, config.arch.norm_position == "post"
        sandwich, has_ffn = config.arch.norm_position == "sandwich", not isinstance(ffn, NoFFN)
        self.attention_norm = make_norm(config)
        self.attention = Attention(config)
        self.attention_out_norm = make_norm(config) if sandwich else nn.Identity()
        self.attention_dropout = nn.Dropout(config.model.dropout)
        self.ffn_norm = make_norm(config) if has_ffn else None
        self.ffn: Any = ffn
        self.ffn_out_norm = make_norm(config) if sandwich and has_ffn else nn.Identity()
        self.ffn_dropout = nn.Dropout(config.ffn_dropout)
        self.run_ffn = Caller(ffn)

    def forward(self, x: Tensor, rotary: Tensor | None, tokens: Tensor | None = None) -> tuple[Tensor, Tensor | float]:
        """The residual stream (B, T, d_model), and what the FFN adds to the training loss."""
        if self.post_norm:
            attended = self.attention_norm(x + self.attention_dropout(self.attention(x, rotary)))
        else:
            mixed = self.attention(self.attention_norm(x), rotary)
            attended = x + self.attention_dropout(self.attention_out_norm(mixed))
        if self.ffn_norm is None:
            return attended, 0.0

        # In post-norm, a copy: a variant may work in place on its input.
        given = attended.clone() if self.post_norm else self.ffn_norm(x if self.parallel else attended)
        penalty = self.run_ffn.penalty(self.ffn, given, tokens)
        out = attended + self.ffn_dropout(self.ffn_out_norm(self.run_ffn(self.ffn, given, tokens)))
        return self.ffn_norm(out) if self.post_norm else out, penalty


def output_layers(ffn: nn.Module, spec: BlockSpec) -> list[nn.Module]:
    """The layers whose input is the hidden units. None can be told if the last matrix is not a layer of its own."""
    uses = spec.traced.uses
    owners = [name.rpartition(".")[0] for name, use in uses.items() if use.kind == "matrix"]
    writers = [name.rpartition(".")[0] for name, use in uses.items() if use.output]
    return (
        [ffn.get_submodule(name) for name in writers]
        if all(name and owners.count(name) == 1 for name in writers)
        else []
    )


def add_hidden_dropout(ffn: nn.Module, spec: BlockSpec, rate: float) -> None:
    if not (layers := output_layers(ffn, spec)) and not isinstance(ffn, NoFFN):
        raise InputError(
            f"ffn.hidden_dropout cannot find the hidden units of ffn={spec.ffn}. Make its last projection a layer, "
            "such as nn.Linear, or give it a dropout of its own and set that through ffn.options."
        )
    for layer in layers:
        layer.register_forward_pre_hook(partial(_drop_input, rate))


def _drop_input(rate: float, layer: nn.Module, given: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return F.dropout(given[0], rate, layer.training), *given[1:]
