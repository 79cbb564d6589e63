import numpy as np
import pytest
import torch
from scipy.special import erf, expit, softmax
from transformers import GptOssConfig, MixtralConfig
from transformers.activations import XIELUActivation
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock, load_balancing_loss_func

from helpers import run, scramble, tokens
from mini_transformer import GPT
from mini_transformer.model import moe
from mini_transformer.plugins.registry import BUILT_IN_FFNS

every_variant = pytest.mark.parametrize("name", list(BUILT_IN_FFNS))


def build_part(config, hidden):
    config.ffn.hidden = hidden
    return GPT(config, 257).blocks[0].ffn


def gelu(x):
    return x * (1 + erf(x / np.sqrt(2))) / 2


def formula(name, w, x):
    """The published definitions, in numpy's float64."""

    def layer(key, x):
        return x @ w[f"{key}.weight"].T + w.get(f"{key}.bias", 0)

    def normed(x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6)

    if name == "none":
        return 0 * x
    if name == "moe":
        odds = softmax(layer("router", x), -1)
        odds *= odds >= np.sort(odds)[..., -2:-1]
        experts = [{k.removeprefix(f"experts.{i}."): v for k, v in w.items()} for i in range(4)]
        return sum(odds[..., [i]] * formula("swiglu", e, x) for i, e in enumerate(experts)) / odds.sum(-1)[..., None]
    u, g = layer("up", x), layer("gate", x) if "gate.weight" in w else None
    hidden = {
        "relu": lambda: np.maximum(u, 0),
        "gelu": lambda: gelu(u),
        "gelu_tanh": lambda: u * (1 + np.tanh(np.sqrt(2 / np.pi) * (u + 0.044715 * u**3))) / 2,
        "silu": lambda: u * expit(u),
        "relu2": lambda: np.maximum(u, 0) ** 2,
        "xielu": lambda: (
            u / 2
            + np.where(
                u > 0,
                np.logaddexp(0, w["alpha_p"]) * u**2,
                (0.5 + np.logaddexp(0, w["alpha_n"])) * (np.expm1(np.minimum(u, -1e-6)) - u),
            )
        ),
        "polynorm": lambda: sum(w["mix"][i] * normed(u ** (3 - i)) for i in range(3)) + w["shift"],
        "linear": lambda: u,
        "glu": lambda: expit(g) * u,
        "bilinear": lambda: g * u,
        "reglu": lambda: np.maximum(g, 0) * u,
        "geglu": lambda: gelu(g) * u,
        "swiglu": lambda: g * expit(g) * u,
        "swiglu_clamped": lambda: (u.clip(-7, 7) + 1) * np.minimum(g, 7) * expit(1.702 * np.minimum(g, 7)),
    }
    return layer("down", hidden[name]())


def inputs():
    return 6 * torch.randn(3, 9, 32, generator=torch.Generator().manual_seed(0))  # large enough to reach the clamps


@every_variant
@pytest.mark.parametrize("bias", [False, True])
def test_equals_its_formula(make, name, bias):
    ffn, x = scramble(build_part(make(f"ffn={name}", f"ffn.bias={bias}"), 24)).double(), inputs().double()
    weights = {key: value.numpy() for key, value in ffn.state_dict().items()}
    assert any(key.endswith("bias") for key in weights) == (bias and name != "none")
    np.testing.assert_allclose(ffn(x).detach(), formula(name, weights, x.numpy()), atol=1e-9)


@every_variant
def test_is_position_wise(make, name):
    ffn, x, order = build_part(make(f"ffn={name}"), 24).double(), inputs().double(), torch.randperm(9)
    others_changed = -3 * x
    others_changed[1, 4] = x[1, 4]
    torch.testing.assert_close(ffn(others_changed)[1, 4], ffn(x)[1, 4])
    torch.testing.assert_close(ffn(x[:, order]), ffn(x)[:, order])


@every_variant
@pytest.mark.parametrize("arch", ["modern", "gpt2"])
def test_the_model_is_causal(make, name, arch):
    model, x = scramble(GPT(make(f"ffn={name}", f"arch={arch}"), 257)).double(), tokens(2, 16)
    changed = torch.cat([x[:, :9], (x[:, 9:] + 1) % 257], 1)
    torch.testing.assert_close(model(changed)[:, :9], model(x)[:, :9])
    assert not torch.allclose(model(changed)[:, 9], model(x)[:, 9])


@every_variant
def test_dropout_is_for_training_only(make, name):
    x, without = tokens(2, 16), GPT(make(f"ffn={name}"), 257)
    for key in ["model.dropout"] + ["ffn.dropout"] * (name != "none"):
        model = GPT(make(f"ffn={name}", f"{key}=0.5"), 257)
        assert not torch.equal(model(x), without(x))
        assert torch.equal(model.eval()(x), without(x))


@pytest.mark.slow
@every_variant
def test_learns(make, name):
    folder = run(make(f"ffn={name}", "train.steps=50", "optim.lr=0.02", "train.eval_every=0"))
    assert folder.result.val_loss < 1.5  # letter frequencies alone give 2.9
    assert [row["update_ratio"] > 0 for row in folder.probes] == ([] if name == "none" else [True, True])


def test_xielu_equals_transformers(make):
    x = inputs()
    torch.testing.assert_close(build_part(make("ffn=xielu"), 8).activation(x), XIELUActivation(dtype=torch.float32)(x))


@torch.no_grad()
def test_clamped_swiglu_equals_gpt_oss(make):
    ours, x = build_part(make("ffn=swiglu_clamped", "ffn.bias=true"), 24), 2 * inputs()[0]
    theirs = GptOssExperts(GptOssConfig(hidden_size=32, intermediate_size=24, num_local_experts=1))
    theirs.gate_up_proj[0] = torch.stack([ours.gate.weight.T, ours.up.weight.T], -1).flatten(1)
    theirs.gate_up_proj_bias[0] = torch.stack([ours.gate.bias, ours.up.bias], -1).flatten()
    theirs.down_proj[0], theirs.down_proj_bias[0] = ours.down.weight.T, ours.down.bias
    expected = theirs(x, torch.zeros(9, 1, dtype=torch.long), torch.ones(9, 1))
    torch.testing.assert_close(ours(x), expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_moe_and_its_balance_loss_equal_mixtral(make):
    ours, x = build_part(make("ffn=moe"), 24), inputs()[:1]
    theirs = MixtralSparseMoeBlock(MixtralConfig(hidden_size=32, intermediate_size=24, num_local_experts=4))
    theirs.gate.weight.copy_(ours.router.weight)
    for i, expert in enumerate(ours.experts):
        theirs.experts.gate_up_proj[i] = torch.cat([expert.gate.weight, expert.up.weight])
        theirs.experts.down_proj[i] = expert.down.weight
    torch.testing.assert_close(ours(x), theirs(x), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ours.penalty(x), 0.001 * load_balancing_loss_func((ours.router(x[0]),), 4, 2))


def test_the_balance_loss_stays_out_of_the_reported_loss(make):
    light, heavy = (run(make("ffn=moe", f"ffn.balance={b}", "train.steps=2")) for b in (0.001, 10))
    assert light.metrics[0]["loss"] == heavy.metrics[0]["loss"]
    assert heavy.metrics[0]["penalty"] > 19
    assert light.metrics[1]["loss"] != heavy.metrics[1]["loss"]
    assert sum(light.probes[0]["expert_load"]) == pytest.approx(1)


def test_rounding_the_experts_batches_changes_no_output_or_gradient(make, monkeypatch):
    ffn, x, found = build_part(make("ffn=moe"), 24), torch.randn(4, 50, 32), []
    for rows in 1, 32:
        monkeypatch.setattr(moe, "ROUND_TO", rows)
        with torch.autocast("cpu", torch.bfloat16):
            out = ffn(x)
        found.append((out, *torch.autograd.grad(out.square().mean(), list(ffn.parameters()))))
    torch.testing.assert_close(*found, rtol=0.02, atol=1e-4)
