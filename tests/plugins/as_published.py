"""FFNs in the forms that papers and repositories give them. Tests load this file as ffn.module."""

import torch
import torch.nn.functional as F
from torch import nn

from mini_transformer import GatedFFN, PlainFFN, register_ffn


class Two(nn.Module):
    def build(self, d_model, hidden, bias=True, **seen):
        self.a, self.b, self.seen = nn.Linear(d_model, hidden, bias), nn.Linear(hidden, d_model, bias), seen

    def forward(self, x):
        return self.b(F.gelu(self.a(x)))


def signature(name, build):
    """A function with the parameters of `build`, which says what it was given."""

    def make(*given):
        module = Two()
        module.build(*given[:-1], **given[-1])
        return module

    register_ffn(name)(build(make))


signature("no_bias", lambda make: lambda d_model, d_ff: make(d_model, d_ff, {}))
signature("short", lambda make: lambda d, h, bias: make(d, h, bias, {}))
signature("starred", lambda make: lambda *sizes, **named: make(*sizes, named["bias"], {}))
signature("beta", lambda make: lambda d, h, beta: make(d, h, False, {"third": beta}))
signature("late_bias", lambda make: lambda d, h, out=None, use_bias=True: make(d, h, use_bias, {"third": out}))
signature("a_rate", lambda make: lambda d, h, p=0.0: make(d, h, False, {"third": p}))
signature("a_flag", lambda make: lambda d, h, squared=True: make(d, h, False, {"third": squared}))
signature("multiple", lambda make: lambda dim, mult=4, dropout=0.0: make(dim, dim * mult, False, {"third": dropout}))


@register_ffn("only_a_rate")
class OnlyARate(Two):
    def __init__(self, dim, dropout=0.1):
        super().__init__()
        self.build(dim, 4 * dim)


@register_ffn("needs_rank")
class NeedsRank(Two):
    def __init__(self, d_model, hidden, rank):
        super().__init__()
        self.build(d_model, hidden + rank)


class GELU(PlainFFN):
    def activation(self, x):
        return F.gelu(x)


@register_ffn("fixed")
def fixed(d_model, hidden, bias):
    return GELU(d_model, 4 * d_model, bias)


@register_ffn("orthogonal")
def orthogonal(d_model, hidden, bias):
    ffn = GELU(d_model, hidden, True)
    nn.init.orthogonal_(ffn.up.weight)
    nn.init.constant_(ffn.up.bias, 1.0)
    nn.init.zeros_(ffn.down.bias)
    return ffn


@register_ffn("by_method")
class ByMethod(GELU):
    def penalty(self, x):
        return self.up(x).square().mean()


@register_ffn("by_storing")
class ByStoring(GELU):
    def activation(self, x):
        self.term = x.square().mean()
        return F.gelu(x)

    def penalty(self, x):
        return self.term


@register_ffn("by_returning")
class ByReturning(GELU):
    def forward(self, x):
        return super().forward(x), self.up(x).square().mean()


@register_ffn("returns_logits")
class ReturnsLogits(GELU):
    def forward(self, x):
        return super().forward(x), self.up(x)


@register_ffn("peeks_with_gradients")
class PeeksWithGradients(GELU):
    def forward(self, x):
        return super().forward(x.roll(-1, 1) if self.training and torch.is_grad_enabled() else x)


@register_ffn("peeks_through_penalty")
class PeeksThroughPenalty(GELU):
    left = {}  # for the next layer

    def __init__(self, d_model, hidden, bias, layer):
        super().__init__(d_model, hidden, bias)
        self.layer = layer

    def penalty(self, x):
        self.left[self.layer + 1] = x.detach().mean(1, keepdim=True)
        return 0.0

    def forward(self, x):
        return super().forward(x + self.left.pop(self.layer, 0))


@register_ffn("shifted")
class Shifted(GELU):
    def forward(self, x):
        return super().forward(x + F.pad(x, (0, 0, 1, -1)))


@register_ffn("own_forward")
class OwnForward(GatedFFN):
    def forward(self, x):
        return self.down(self.gate(x).tanh() * self.up(x))


@register_ffn("balanced")
class Balanced(nn.Module):
    """DeepSeek-V3's routing: a bias chooses the experts, and moves against their load after each step."""

    tensor_roles = {"router.*": {"optimizer": "adamw", "lr": 0.1, "decay": False}}

    def __init__(self, d_model, hidden, bias, in_forward=False):
        super().__init__()
        self.router, self.in_forward = nn.Linear(d_model, 4, bias=False), in_forward
        self.experts = nn.ModuleList(GELU(d_model, hidden, bias) for _ in range(4))
        for name in "offset", "load", "seen":
            self.register_buffer(name, torch.zeros(4))

    def forward(self, x):
        score = self.router(x).sigmoid()
        chosen = torch.zeros_like(score).scatter(-1, (score + self.offset).topk(2).indices, 1.0)
        if self.training:
            self.load += chosen.flatten(0, 1).sum(0)
            if self.in_forward:
                self.after_step()
        return sum((score * chosen)[..., [i]] * expert(x) for i, expert in enumerate(self.experts))

    def after_step(self):
        self.offset += 0.002 * (self.load.mean() - self.load)
        self.seen += self.load
        self.load.zero_()


def product(name, shapes, forward):
    @register_ffn(name)
    class Product(nn.Module):
        def __init__(self, d_model, hidden, bias):
            super().__init__()
            self.w = nn.ParameterList(torch.randn(shape) for shape in shapes(d_model, hidden))

        def forward(self, x):
            return forward(x, *self.w)


def attend(x, keys, values):
    return F.scaled_dot_product_attention(x[:, None], *(w.expand(len(x), 1, -1, -1) for w in (keys, values)))[:, 0]


def grouped(x, up, down):
    rows = x.flatten(0, 1)
    ends = torch.tensor([len(rows) // 2, len(rows)], dtype=torch.int32)
    return F.grouped_mm(F.grouped_mm(rows, up, offs=ends), down, offs=ends).view_as(x)


def bag(x, keys, values):
    weight, index = (x.flatten(0, 1) @ keys).topk(2)
    return F.embedding_bag(index, values, per_sample_weights=weight, mode="sum").view_as(x)


product("attention", lambda d, h: [(h, d), (h, d)], attend)
product("grouped", lambda d, h: [(2, d, h), (2, h, d)], grouped)
product("bag", lambda d, h: [(d, h), (h, d)], bag)
product("bilinear_form", lambda d, h: [(h, d, d), (h, d)], lambda x, a, b: F.bilinear(x, x, a) @ b)
product("distances", lambda d, h: [(h, d), (h, d)], lambda x, a, b: torch.cdist(x, a[None]) @ b)
product("manhattan", lambda d, h: [(h, d), (h, d)], lambda x, a, b: torch.cdist(x, a[None], p=1) @ b)
product("vector", lambda d, h: [(d,)], lambda x, a: x * (x @ a)[..., None])
product("softened", lambda d, h: [(d, h), (h, d)], lambda x, a, b: x @ a.softmax(0) @ b)
product("by_hand", lambda d, h: [(d, h), (h, d)], lambda x, a, b: (x[..., None] * a).sum(-2) @ b)
product("shifts", lambda d, h: [(3, d, d), (3, 1, d)], lambda x, a, b: (x.flatten(0, 1) @ a + b).sum(0).view_as(x))
