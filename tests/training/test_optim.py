import math
from copy import deepcopy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from helpers import tokens
from mini_transformer import GPT
from mini_transformer.training.optim import Guard, Optimizer, learning_rate, orthogonalise


def backward(model, step):
    model.zero_grad()
    x = (tokens(4, 17) + step) % 257
    model(x[:, :-1], x[:, 1:])[0].mean().backward()


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_updates_equal_torchs(make, name):
    config = make("arch=gpt2", "ffn=swiglu", f"optim={name}", "optim.weight_decay=0.1")
    ours = GPT(config, 257)
    theirs, before = deepcopy(ours), deepcopy(ours)
    weights = dict(theirs.named_parameters())
    inner = [weights.pop(key) for key in list(weights) if name == "muon" and "blocks" in key and weights[key].ndim == 2]
    groups = [{"params": [weight], "weight_decay": 0.1 * (weight.ndim == 2)} for weight in weights.values()]
    references = [torch.optim.AdamW(groups, 0.01, (0.9, 0.95))]
    if inner:
        references.append(torch.optim.Muon(inner, 0.01, 0.1, 0.9, adjust_lr_fn="match_rms_adamw"))
    optimizer = Optimizer(ours, config.optim, torch.bfloat16)
    for step in range(4):
        backward(ours, step)
        for mine, other in zip(ours.parameters(), theirs.parameters()):
            other.grad = mine.grad.clone()
        optimizer.step(torch.tensor(0.01), torch.tensor(0.0))
        for reference in references:
            reference.step()
    for mine, other, was in zip(ours.parameters(), theirs.parameters(), before.parameters()):
        assert (mine - other).norm() <= (0.06 if inner else 1e-4) * (other - was).norm()  # Muon iterates in bf16


@pytest.mark.parametrize("shape", [(16, 16), (16, 64), (16, 4), (16, 12)])
def test_orthogonalising_applies_the_polynomial_to_each_singular_value(shape):
    x = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, -3, 16)[:, None]
    u, s, v = torch.linalg.svd(x.double(), full_matrices=False)
    s = s / s.norm(dim=1, keepdim=True)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    torch.testing.assert_close(orthogonalise(x).double(), u * s[:, None] @ v, atol=2e-3, rtol=0)


def test_a_skipped_update_changes_nothing_even_with_nan(make):
    config = make("optim.weight_decay=0.1")
    model = GPT(config, 257)
    optimizer = Optimizer(model, config.optim, torch.float32)
    backward(model, 0)
    optimizer.step(torch.tensor(0.01), torch.tensor(0.0))
    before = deepcopy((model.state_dict(), optimizer.state))
    for weight in model.parameters():
        weight.grad.fill_(math.nan)
    optimizer.step(torch.tensor(0.01), torch.tensor(1.0))
    torch.testing.assert_close((model.state_dict(), optimizer.state), before, atol=0, rtol=0)


def test_schedules(make):
    def rates(*overrides):
        config = make("train.steps=1000", "optim.lr=1", "optim.warmup=100", *overrides)
        return [learning_rate(config.optim, config.train.steps, step) for step in (1, 100, 501, 551, 751, 1000)]

    assert rates("optim.schedule=constant") == [0.01, 1, 1, 1, 1, 1]
    assert rates("optim.schedule=wsd") == pytest.approx([0.01, 1, 1, 0.9, 0.5, 0.002])
    cosine = [0.1 + 0.45 * (1 + math.cos(math.pi * done / 900)) for done in (400, 450, 650, 899)]
    assert rates("optim.schedule=cosine", "optim.final_lr=0.1") == pytest.approx([0.01, 1, *cosine])


def guarded(config, norms):
    """For each gradient norm: the norm afterwards, whether it was skipped, whether it was clipped adaptively."""
    guard, outcomes = Guard(config.optim, torch.device("cpu")), []
    for norm in norms:
        grads = [torch.tensor([0.6 * norm]), torch.tensor([0.8 * norm])]
        _, skip, clipped = guard(grads)
        outcomes.append((pytest.approx(torch.cat(grads).norm().item(), rel=1e-3), bool(skip), bool(clipped)))
    return outcomes


def test_clipping_and_the_remedies(make):
    steady = [0.9, 1.1] * 100  # mean 1, sd 0.1
    assert guarded(make(), [0.5, 30]) == [(0.5, False, False), (1, False, False)]
    assert guarded(make("optim.clip=0"), [*steady, 30])[-1] == (30, False, False)
    assert [skip for _, skip, _ in guarded(make("optim.skip_spikes=true"), [*steady, 30, 1, 30])[199:]] == [0, 1, 0, 1]
    assert not guarded(make("optim.skip_spikes=true"), steady + [3] * 100)[-1][1]  # a lasting rise is accepted
    zclip = 1.0015 + 2.5**2 * 0.1 / 10
    assert guarded(make("optim.clip=0", "optim.adaptive_clip=true"), [*steady, 2])[-1] == (zclip, False, True)


class TF32(TorchDispatchMode):
    """Products whose operands keep ten bits of mantissa."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("bmm", "baddbmm"):
            args = (
                *args[:-2],
                *(((x.contiguous().view(torch.int32) + 0x1000) & -0x2000).view(torch.float32) for x in args[-2:]),
            )
        return func(*args, **(kwargs or {}))


def test_orthogonalising_survives_tf32(monkeypatch):
    monkeypatch.setattr(torch, "get_float32_matmul_precision", lambda: "high")
    draw = torch.Generator().manual_seed(0)
    x = torch.randn(4, 64, 2, generator=draw) @ torch.randn(4, 2, 256, generator=draw)  # as gradients are, of low rank
    with TF32():
        result = orthogonalise(x + 1e-3 * torch.randn(4, 64, 256, generator=draw))
    assert torch.linalg.svdvals(result).max() < 1.25
