"""FFNs as researchers write them. Tests load this file as ffn.module."""

import torch
import torch.nn.functional as F
from torch import nn

from mini_transformer import GatedFFN, PlainFFN, register_ffn


def parameter(*shape):
    return nn.Parameter(torch.empty(shape))


class GELU(PlainFFN):
    def activation(self, x):
        return F.gelu(x)


def spelling(name, shapes, forward):
    """A GELU of two bare tensors, whose names say nothing."""

    @register_ffn(name)
    class Spelling(nn.Module):
        def __init__(self, d_model, hidden, bias):
            super().__init__()
            self.a, self.b = (parameter(*shape) for shape in shapes(d_model, hidden))

        def forward(self, x):
            return forward(x, self.a, self.b)


spelling("right", lambda d, h: [(d, h), (h, d)], lambda x, a, b: F.gelu(x @ a) @ b)
spelling("left", lambda d, h: [(h, d), (d, h)], lambda x, a, b: (b @ F.gelu(a @ x.mT)).mT)
spelling("stacked", lambda d, h: [(1, h, d), (1, d, h)], lambda x, a, b: F.gelu(x @ a.mT) @ b.mT)
spelling("indexed", lambda d, h: [(1, h, d), (1, d, h)], lambda x, a, b: F.linear(F.gelu(F.linear(x, a[0])), b[0]))
spelling("masked", lambda d, h: [(d, h), (h, d)], lambda x, a, b: F.gelu(x @ (a * torch.ones_like(a))) @ b.clone())
spelling("conv", lambda d, h: [(h, d, 1), (d, h, 1)], lambda x, a, b: F.conv1d(F.gelu(F.conv1d(x.mT, a)), b).mT)
spelling(
    "einsum",
    lambda d, h: [(d, 2, h // 2), (2, h // 2, d)],
    lambda x, a, b: torch.einsum("btgh,ghd->btd", F.gelu(torch.einsum("btd,dgh->btgh", x, a)), b),
)
spelling("elementwise", lambda d, h: [(d, h), (h, d)], lambda x, a, b: F.gelu((x[..., None] * a).sum(-2)) @ b)


@register_ffn("hf_gpt2")
def hf_gpt2(d_model, hidden):
    from transformers.models.gpt2.modeling_gpt2 import GPT2MLP, GPT2Config

    return GPT2MLP(hidden, GPT2Config(n_embd=d_model, activation_function="gelu", resid_pdrop=0.0))


@register_ffn("hf_llama")
def hf_llama(d_model, hidden, bias):
    from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP

    return LlamaMLP(LlamaConfig(hidden_size=d_model, intermediate_size=hidden, mlp_bias=bias, num_attention_heads=1))


@register_ffn("hf_mixtral")
def hf_mixtral(d_model, hidden):
    from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralSparseMoeBlock

    return MixtralSparseMoeBlock(MixtralConfig(hidden_size=d_model, intermediate_size=hidden, num_local_experts=4))


@register_ffn("fused")
class Fused(nn.Module):
    def __init__(self, d_model, hidden, bias):
        super().__init__()
        self.both, self.out = nn.Linear(d_model, 2 * hidden, bias), nn.Linear(hidden, d_model, bias)

    def forward(self, x):
        gate, up = self.both(x).chunk(2, -1)
        return self.out(F.silu(gate) * up)


@register_ffn("twice")
class Twice(GELU):
    def forward(self, x):
        return super().forward(super().forward(x))


@register_ffn("tied")
class Tied(nn.Module):
    def __init__(self, d_model, hidden, bias):
        super().__init__()
        self.w = parameter(d_model, hidden)

    def forward(self, x):
        return F.gelu(x @ self.w) @ self.w.T


@register_ffn("memory")
class Memory(nn.Module):
    def __init__(self, d_model, hidden, bias):
        super().__init__()
        self.keys, self.values = parameter(hidden, d_model), parameter(hidden, d_model)

    def forward(self, x):
        scores, chosen = (x @ self.keys.T).topk(min(8, len(self.keys)))
        return torch.einsum("btk,btkd->btd", scores.softmax(-1), self.values[chosen])


@register_ffn("factored")
class Factored(GELU):
    """Its last projection is a product of two matrices. It also has a gate, a frozen matrix and a threshold."""

    def __init__(self, d_model, hidden, bias, rank=4):
        super().__init__(d_model, hidden, bias)
        del self.down
        self.a, self.b, self.valve = parameter(hidden, rank), parameter(rank, d_model), nn.Linear(d_model, d_model)
        self.eye = nn.Parameter(torch.eye(d_model), requires_grad=False)
        self.threshold = nn.Parameter(torch.full((hidden,), -0.5))

    def forward(self, x):
        return F.gelu(self.up(x) + self.threshold) @ (self.a @ self.b) @ self.eye * self.valve(x).sigmoid()


@register_ffn("zeroed")
class Zeroed(GELU):
    def reset_parameters(self):
        self.down.weight.zero_()
        self.up.weight[0] = torch.randn(self.up.in_features)


@register_ffn("zeroed_too_soon")
class ZeroedTooSoon(GELU):
    def __init__(self, d_model, hidden, bias):
        super().__init__(d_model, hidden, bias)
        nn.init.zeros_(self.down.weight)


@register_ffn("by_token")
class ByToken(GELU):
    def __init__(self, d_model, hidden, bias, layer, n_layers, vocab_size, scale=1.0):
        super().__init__(d_model, hidden, bias)
        self.table, self.given = nn.Embedding(vocab_size, 2), (layer, n_layers, vocab_size, scale)

    def forward(self, x, tokens):
        return super().forward(x) * self.table(tokens).mean(-1, keepdim=True)

    def penalty(self, x):
        return self.given[-1] + 0 * x.sum()


@register_ffn("peeks")
class Peeks(GELU):
    """A centred filter that starts at zero."""

    def __init__(self, d_model, hidden, bias, layer):
        super().__init__(d_model, hidden, bias)
        self.filter, self.last = nn.Parameter(torch.zeros(d_model, 1, 3)), layer == 1

    def forward(self, x):
        mixed = F.conv1d(x.mT, self.filter, padding=1, groups=x.shape[-1]).mT
        return super().forward(x) + self.last * mixed


@register_ffn("batch_norm")
class BatchNormed(GELU):
    def __init__(self, d_model, hidden, bias):
        super().__init__(d_model, hidden, bias)
        self.norm = nn.BatchNorm1d(hidden)

    def activation(self, x):
        return self.norm(x.mT).mT.relu()


@register_ffn("next_token")
class NextToken(ByToken):
    def forward(self, x, tokens):
        return super().forward(x, tokens.roll(-1, 1))


@register_ffn("honest")
class Honest(GELU):
    """Looks back, is noisy in training, and counts its calls."""

    def __init__(self, d_model, hidden, bias):
        super().__init__(d_model, hidden, bias)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        x = x + F.pad(x, (0, 0, 1, -1)) + self.training * 0.1 * torch.randn_like(x)
        return super().forward(x) * (1 + self.calls.item() / 100 * self.training)


@register_ffn("in_place")
class InPlace(GatedFFN):
    def activation(self, x):
        return F.relu(x, inplace=True)


SLOPE = torch.tensor(0.0)


@register_ffn("step")
class Step(GatedFFN):
    def activation(self, x):
        return (x > SLOPE).float()


@register_ffn("unprobeable")
class Unprobeable(GELU):
    def forward(self, x):
        assert self.training or not torch.is_grad_enabled()
        return super().forward(x)


@register_ffn("idle")
class Idle(GELU):
    def __init__(self, d_model, hidden, bias):
        super().__init__(d_model, hidden, bias)
        self.unused = nn.Parameter(torch.ones(3))


@register_ffn("balanced")
class Balanced(PlainFFN):
    """Every rank must reach `after_step` as often as the others."""

    def __init__(self, d_model, hidden, bias):
        super().__init__(d_model, hidden, bias)
        self.register_buffer("load", torch.zeros(hidden))
        self.register_buffer("shift", torch.zeros(hidden))

    def activation(self, x):
        if self.training:
            self.load += x.detach().flatten(0, -2).sum(0)
        return F.gelu(x + self.shift)

    def after_step(self):
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(self.load)
        self.shift -= 1e-3 * self.load.tanh()
        self.load.zero_()
