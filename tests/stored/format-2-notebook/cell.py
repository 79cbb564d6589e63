import torch.nn.functional as F

from mini_transformer import GatedFFN, register_ffn


@register_ffn("mishglu")
class MishGLU(GatedFFN):
    def activation(self, x):
        return F.mish(x)
