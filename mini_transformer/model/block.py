"""A residual block: attention, then the FFN."""

from torch import Tensor, nn

from mini_transformer.model.caller import FFNCaller, Penalty
from mini_transformer.model.ffn import NoFFN
from mini_transformer.model.mixing import mix_locally
from mini_transformer.model.norm import make_norm
from mini_transformer.model.shape import ModelShape


class Block(nn.Module):
    """With a `first_ffn` it is a Macaron block, which starts with a block that has that FFN and no attention."""

    def __init__(
        self, shape: ModelShape, attention: nn.Module | None, ffn: nn.Module, first_ffn: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.shape, self.has_ffn, self.call_ffn = shape, not isinstance(ffn, NoFFN), FFNCaller(ffn)
        sandwich = shape.norm_position == "sandwich"

        def norm_if(wanted: bool) -> nn.Module:
            return make_norm(shape) if wanted else nn.Identity()

        self.first = None if first_ffn is None else Block(shape, None, first_ffn)
        self.attention_norm = norm_if(attention is not None)
        self.attention = attention
        self.attention_out_norm = norm_if(attention is not None and sandwich)
        self.attention_dropout = nn.Dropout(shape.dropout)
        self.ffn_norm = norm_if(self.has_ffn)
        self.ffn = ffn
        self.ffn_out_norm = norm_if(self.has_ffn and sandwich)
        self.ffn_dropout = nn.Dropout(shape.ffn_dropout)

    def forward(self, x: Tensor, rotary: Tensor | None, tokens: Tensor | None = None) -> tuple[Tensor, Penalty]:
        """The residual stream (B, T, D), and what the FFN adds to the training loss."""
        penalties: list[Penalty] = []
        if self.first is not None:
            x, penalty = self.first(x, rotary, tokens)
            penalties.append(penalty)

        if self.shape.norm_position == "post":
            x = self.attention_norm(x + self.attend(x, rotary))
            x = self.ffn_norm(x + self.feed_forward(x.clone(), tokens, penalties))  # an FFN may work in place
        elif self.shape.parallel:
            x = x + self.attend(self.attention_norm(x), rotary) + self.feed_forward(self.ffn_norm(x), tokens, penalties)
        else:
            x = x + self.attend(self.attention_norm(x), rotary)
            x = x + self.feed_forward(self.ffn_norm(x), tokens, penalties)
        return x, sum(penalties)

    def attend(self, x: Tensor, rotary: Tensor | None) -> Tensor | float:
        if self.attention is None:
            return 0.0
        return self.attention_dropout(self.attention_out_norm(self.attention(x, rotary)))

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
