import torch
import torch.nn.functional as F
from torch import nn

from mini_transformer import GatedFFN, register_ffn


@register_ffn("stacked")
class Stacked(nn.Module):
    def __init__(self, d_model, hidden, bias, config):
        super().__init__()
        self.weight = config.balance
        self.up = nn.Parameter(0.1 * torch.randn(1, hidden, d_model))
        self.down = nn.Linear(hidden, d_model, bias)

    def forward(self, x):
        return self.down(F.gelu(x @ self.up.mT))

    def penalty(self, x):
        return self.weight * self.up.square().mean()


@register_ffn("mishglu")
class MishGLU(GatedFFN):
    def activation(self, x):
        return F.mish(x)
