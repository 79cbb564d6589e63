from torch import nn

from mini_transformer import register_norm

register_norm("torch_rms")(nn.RMSNorm)
