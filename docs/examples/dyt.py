"""Dynamic tanh in place of a norm (Zhu et al., 2025)."""

import torch
from torch import nn

from mini_transformer import register_norm


@register_norm("dyt")
class DyT(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.alpha = nn.Parameter(torch.tensor(0.5))
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.weight * torch.tanh(self.alpha * x)
