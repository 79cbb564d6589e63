"""A sigmoid gate on what the heads have gathered (Qiu et al., 2025)."""

from torch import nn

from mini_transformer import Attention, register_attention


@register_attention("gated")
class GatedAttention(Attention):
    def __init__(self, d_model, n_heads):
        super().__init__(d_model, n_heads)
        self.gate = nn.Linear(d_model, d_model, bias=False)

    def forward(self, x, rotate):
        return self.out(self.heads(x, rotate) * self.gate(x).sigmoid())
