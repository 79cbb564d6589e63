import torch
import torch.nn.functional as F
from torch import nn

from mini_transformer import register_ffn


@register_ffn("grouped")
class Grouped(nn.Module):
    """Each hidden unit reads half of the channels, and writes to all."""

    def __init__(self, d_model, hidden):
        super().__init__()
        self.up = nn.ModuleList(nn.Linear(d_model // 2, hidden // 2, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden // 2 * 2, d_model, bias=False)

    def forward(self, x):
        return self.down(F.gelu(torch.cat([up(half) for up, half in zip(self.up, x.chunk(2, -1))], -1)))
