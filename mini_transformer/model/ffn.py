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
        """Each of the two curved terms is zero on the other's side. A slope without an axis leaves x in 16 bits."""
        positive, negative = F.softplus(self.alpha_p[0]), 0.5 + F.softplus(self.alpha_n[0])
        return x * (positive * F.relu(x) + 0.5) + negative * (F.elu(x) - x)


class PolyNorm(PlainFFN):
    """A learned mix of x^3, x^2 and x, each normalised over the hidden units."""

    def __init__(self, d_model: int, hidden: int, bias: bool) -> None:
        super().__init__(d_model, hidden, bias)
        self.mix = nn.Parameter(torch.full((3,), 1 / 3))
        self.shift = nn.Parameter(torch.zeros(1))

    def activation(self, x: Tensor) -> Tensor:
        if x.dtype == torch.float16:  # which the sixth power would overflow
            x = x.float()
        square = x * x
        fourth = square * square
        mean_squares = torch.stack([power.mean(-1, keepdim=True) for power in (fourth * square, fourth, square)], -1)
        a, b, c = (self.mix * (mean_squares.type_as(self.mix) + 1e-6).rsqrt()).type_as(x).unbind(-1)
        return (a * square + b * x + c) * x + self.shift[0]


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
