"""The feed-forward variants. Each maps every position's vector to a new one, on its own."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class PlainFFN(nn.Module):
    """down(activation(up(x)))"""

    def __init__(self, d_model: int, hidden: int, bias: bool) -> None:
        super().__init__()
        self.up = nn.Linear(d_model, hidden, bias)
        self.down = nn.Linear(hidden, d_model, bias)

    def activation(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(x)))


class GatedFFN(nn.Module):
    """down(activation(gate(x)) * up(x))"""

    def __init__(self, d_model: int, hidden: int, bias: bool) -> None:
        super().__init__()
        self.gate = nn.Linear(d_model, hidden, bias)
        self.up = nn.Linear(d_model, hidden, bias)
        self.down = nn.Linear(hidden, d_model, bias)

    def activation(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.gate(x)) * self.up(x))


class ReLU(PlainFFN):
    def activation(self, x: Tensor) -> Tensor:
        return F.relu(x)


class GELU(PlainFFN):
    def activation(self, x: Tensor) -> Tensor:
        return F.gelu(x)


class TanhGELU(PlainFFN):
    """The approximation that GPT-2 was trained with."""

    def activation(self, x: Tensor) -> Tensor:
        return F.gelu(x, approximate="tanh")


class SiLU(PlainFFN):
    def activation(self, x: Tensor) -> Tensor:
        return F.silu(x)


class SquaredReLU(PlainFFN):
    def activation(self, x: Tensor) -> Tensor:
        x = F.relu(x)
        return x * x


class XIELU(PlainFFN):
    """arXiv 2411.13010. Both learned slopes start at 0.8."""

    def __init__(self, d_model: int, hidden: int, bias: bool) -> None:
        super().__init__(d_model, hidden, bias)
        self.alpha_p = nn.Parameter(torch.tensor([math.log(math.expm1(0.8))]))
        self.alpha_n = nn.Parameter(torch.tensor([math.log(math.expm1(0.8 - 0.5))]))

    def activation(self, x: Tensor) -> Tensor:
        positive = F.softplus(self.alpha_p) * x * x
        negative = (0.5 + F.softplus(self.alpha_n)) * (torch.expm1(x.clamp(max=-1e-6)) - x)
        return torch.where(x > 0, positive, negative) + 0.5 * x


class PolyNorm(PlainFFN):
    """A learned mix of x^3, x^2 and x, each normalised over the hidden units."""

    def __init__(self, d_model: int, hidden: int, bias: bool) -> None:
        super().__init__(d_model, hidden, bias)
        self.mix = nn.Parameter(torch.full((3,), 1 / 3))
        self.shift = nn.Parameter(torch.zeros(1))

    def activation(self, x: Tensor) -> Tensor:
        x = x.type_as(self.mix)  # the sixth power inside the norm overflows fp16
        cubic, square, linear = (F.rms_norm(x**power, x.shape[-1:], eps=1e-6) for power in (3, 2, 1))
        return self.mix[0] * cubic + self.mix[1] * square + self.mix[2] * linear + self.shift


class GLU(GatedFFN):
    def activation(self, x: Tensor) -> Tensor:
        return torch.sigmoid(x)


class Bilinear(GatedFFN):
    def activation(self, x: Tensor) -> Tensor:
        return x


class ReGLU(GatedFFN):
    def activation(self, x: Tensor) -> Tensor:
        return F.relu(x)


class GEGLU(GatedFFN):
    def activation(self, x: Tensor) -> Tensor:
        return F.gelu(x)


class SwiGLU(GatedFFN):
    def activation(self, x: Tensor) -> Tensor:
        return F.silu(x)


class ClampedSwiGLU(GatedFFN):
    """The SwiGLU of gpt-oss, whose gate and value are clamped."""

    def activation(self, x: Tensor) -> Tensor:
        x = x.clamp(max=7)
        return x * torch.sigmoid(1.702 * x)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.gate(x)) * (self.up(x).clamp(-7, 7) + 1))


class Linear(PlainFFN):
    """The control for the nonlinearity."""

    def activation(self, x: Tensor) -> Tensor:
        return x


class NoFFN(nn.Module):
    """The control for the FFN itself: the blocks have attention only."""

    def __init__(self, d_model: int, hidden: int, bias: bool) -> None:
        super().__init__()

    def forward(self, x: Tensor) -> Tensor:
        return torch.zeros_like(x)


# By the name that `ffn=` takes.
DENSE_FFNS: dict[str, type[nn.Module]] = {
    "relu": ReLU,
    "gelu": GELU,
    "gelu_tanh": TanhGELU,
    "silu": SiLU,
    "relu2": SquaredReLU,
    "xielu": XIELU,
    "polynorm": PolyNorm,
    "glu": GLU,
    "bilinear": Bilinear,
    "reglu": ReGLU,
    "geglu": GEGLU,
    "swiglu": SwiGLU,
    "swiglu_clamped": ClampedSwiGLU,
    "linear": Linear,
    "none": NoFFN,
}
