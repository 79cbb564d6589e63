import torch.nn.functional as F
from torch import nn

from mini_transformer import GatedFFN, register_ffn


@register_ffn("mishglu")
class MishGLU(GatedFFN):
    def activation(self, x):
        return F.mish(x)


@register_ffn("lowrank")
class LowRank(nn.Module):
    def __init__(self, d_model, hidden, rank=16):
        super().__init__()
        self.squeeze = nn.Linear(d_model, rank, bias=False)
        self.up = nn.Linear(rank, hidden, bias=False)
        self.down = nn.Linear(hidden, d_model, bias=False)

    def forward(self, x):
        return self.down(F.gelu(self.up(self.squeeze(x))))
