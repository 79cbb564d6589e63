"""A learned blend of Swish and squared ReLU, with two weights for each hidden unit."""

import torch
from torch import nn

from mini_transformer import PlainFFN, register_ffn


@register_ffn("qswish")
class QSwish(PlainFFN):
    def __init__(self, d_model, hidden, bias):
        super().__init__(d_model, hidden, bias)
        self.linear = nn.Parameter(torch.full([hidden], 0.5))
        self.square = nn.Parameter(torch.full([hidden], 0.5))

    def activation(self, x):
        return x * (self.linear + self.square * x) * (2 * x).sigmoid()
