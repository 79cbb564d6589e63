"""A residual block: attention, then the FFN."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from mini_transformer.model.caller import Caller, Penalty
from mini_transformer.model.ffn import NoFFN
from mini_transformer.model.mixing import mix_locally
from mini_transformer.model.shape import ModelShape


class Block(nn.Module):
    """With a `first_ffn` it is a Macaron block, which starts with a block that has that FFN and no attention."""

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
        """The residual stream (B, T, D), and what its parts add to the training loss."""
        penalties: list[Penalty] = []
        if self.first is not None:
            x, penalty = self.first(x, rotary, tokens)
            penalties.append(penalty)
        attend = partial(self.attend, rotary=rotary, tokens=tokens, penalties=penalties)
        feed_forward = partial(self.feed_forward, tokens=tokens, penalties=penalties)

        if self.shape.norm_position == "post":  # a part may work in place
            x = self.attention_norm(x + attend(x.clone()))
            x = self.ffn_norm(x + feed_forward(x.clone()))
        elif self.shape.parallel:
            x = x + attend(self.attention_norm(x)) + feed_forward(self.ffn_norm(x))
        else:
            x = x + attend(self.attention_norm(x))
            x = x + feed_forward(self.ffn_norm(x))
        return x, sum(penalties)

    def attend(
        self, x: Tensor, rotary: Tensor | None, tokens: Tensor | None, penalties: list[Penalty]
    ) -> Tensor | float:
        if self.attention is None or self.call_attention is None:
            return 0.0
        output, penalty = self.call_attention(self.attention, x, tokens, rotary)
        penalties.append(penalty)
        return self.attention_dropout(self.attention_out_norm(output))

    def feed_forward(self, x: Tensor, tokens: Tensor | None, penalties: list[Penalty]) -> Tensor | float:
        if not self.has_ffn:
            return 0.0
        if self.shape.local_mixing:
            x = mix_locally(x)
        output, penalty = self.call_ffn(self.ffn, x, tokens)
        output = self.ffn_dropout(self.ffn_out_norm(output))
        if self.shape.macaron:
            output, penalty = output / 2, penalty / 2
        penalties.append(penalty)
        return output
