from own_helper import squash

from mini_transformer import PlainFFN, register_ffn


@register_ffn("scaled")
class Scaled(PlainFFN):
    def __init__(self, d_model, hidden, bias, scale=1.0):
        super().__init__(d_model, hidden, bias)
        self.scale = scale

    def activation(self, x):
        return self.scale * squash(x)
