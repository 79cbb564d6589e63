"""Twenty copies of GELU. A weight is drawn from the seed and its name, so each copy starts from other weights."""

import torch.nn.functional as F
from torch import nn

from mini_transformer import register_ffn


class Placebo(nn.Module):
    def __init__(self, d_model, hidden, name):
        super().__init__()
        self.name = name
        self.add_module(name, nn.ModuleList([nn.Linear(d_model, hidden, False), nn.Linear(hidden, d_model, False)]))

    def forward(self, x):
        up, down = self.get_submodule(self.name)
        return down(F.gelu(up(x)))


def register(name):
    register_ffn(name)(lambda d_model, hidden: Placebo(d_model, hidden, name))


for number in range(1, 21):
    register(f"placebo{number}")
