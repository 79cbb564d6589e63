"""A residual block: attention, then the FFN."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mini_transformer.model.caller import Caller, Penalty
from mini_transformer.model.ffn import NoFFN
from mini_transformer.model.shape import ModelShape


class Block(nn.Module):
    """A `first_ffn` makes it a Macaron block, which starts with an inner block of that FFN and no attention."""

    def __init__(
        self,
        shape: ModelShape,
        make_norm: Callable[[], nn.Module],
        attention: nn.Module | None,
        ffn: nn.Module,
        first_ffn: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.shape, self.has_ffn = shape, not isinstance(ffn, NoFFN)
        self.call_attention, self.call_ffn = None if attention is None else Caller(attention), Caller(ffn)
        sandwich = shape.norm_position == "sandwich"

        def norm_if(wanted: bool) -> nn.Module:
            return make_norm() if wanted else nn.Identity()

        self.first = None if first_ffn is None else Block(shape, make_norm, None, first_ffn)
        self.attention_norm = norm_if(attention is not None)
        self.attention = attention
        self.attention_out_norm = norm_if(attention is not None and sandwich)
        self.attention_dropout = nn.Dropout(shape.dropout)
        self.ffn_norm = norm_if(self.has_ffn)
        self.ffn = ffn
        self.ffn_out_norm = norm_if(self.has_ffn and sandwich)
        self.ffn_dropout = nn.Dropout(shape.ffn_dropout)

    def forward(self, x: Tensor, rotary: Tensor | None, tokens: Tensor | None = None) -> tuple[Tensor, Penalty]:
        """Returns the residual stream (B, T, D), and what the block's parts add to the training loss."""
        first_penalty: Penalty = 0.0
        if self.first is not None:
            x, first_penalty = self.first(x, rotary, tokens)
        if self.shape.norm_position == "post":  # each part gets a copy, since it may work in place
            h, attention_penalty = self.attend(x.clone(), rotary, tokens)
            x = self.attention_norm(x + h)
            h, ffn_penalty = self.feed_forward(x.clone(), tokens)
            x = self.ffn_norm(x + h)
        elif self.shape.parallel:
            attended, attention_penalty = self.attend(self.attention_norm(x), rotary, tokens)
            h, ffn_penalty = self.feed_forward(self.ffn_norm(x), tokens)
            x = x + attended + h
        else:
            h, attention_penalty = self.attend(self.attention_norm(x), rotary, tokens)
            x = x + h
            h, ffn_penalty = self.feed_forward(self.ffn_norm(x), tokens)
            x = x + h
        return x, first_penalty + attention_penalty + ffn_penalty

    def attend(self, x: Tensor, rotary: Tensor | None, tokens: Tensor | None) -> tuple[Tensor | float, Penalty]:
        if self.attention is None or self.call_attention is None:
            return 0.0, 0.0
        h, penalty = self.call_attention(self.attention, x, tokens, rotary)
        return self.attention_dropout(self.attention_out_norm(h)), penalty

    def feed_forward(self, x: Tensor, tokens: Tensor | None) -> tuple[Tensor | float, Penalty]:
        if not self.has_ffn:
            return 0.0, 0.0
        if self.shape.local_mixing:
            x = mix_locally(x)
        if (gain := self.shape.ffn_gain) == 1:
            h, penalty = self.call_ffn(self.ffn, x, tokens)
        else:
            h, penalty = self.call_ffn(self.ffn, gain * x, tokens)
            h = h / gain
        h = self.ffn_dropout(self.ffn_out_norm(h))
        return (h / 2, penalty / 2) if self.shape.macaron else (h, penalty)


def mix_locally(x: Tensor) -> Tensor:
    """Takes the third quarter of the channels from the position before, and the fourth from two before.

    A tiny model's attention learns to fetch those tokens at a pace that is mostly luck, and this removes that noise.
    """
    quarter = x.shape[-1] // 4
    here, one_before, two_before = x.split([x.shape[-1] - 2 * quarter, quarter, quarter], -1)
    return torch.cat([here, _delayed(one_before, 1), _delayed(two_before, 2)], -1)


def _delayed(x: Tensor, positions: int) -> Tensor:
    """(B, T, channels), with zeros at the start."""
    positions = min(positions, x.shape[1])
    return F.pad(x, (0, 0, positions, -positions))
