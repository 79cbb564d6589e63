"""How a variant is written down changes nothing."""

import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from helpers import WRITTEN, run, tokens
from mini_transformer import GPT, InputError
from mini_transformer.fairness.accounting import measure, treatment_notes
from mini_transformer.plugins.registry import BUILT_IN_FFNS
from mini_transformer.training.optim import Optimizer

# For each spelling of GELU: its two tensors, given the built-in's (hidden, d_model) and (d_model, hidden).
SPELLINGS = {
    **dict.fromkeys(("right", "masked", "hf_gpt2"), lambda up, down: (up.T, down.T)),
    **dict.fromkeys(("left", "stacked", "indexed", "conv"), lambda up, down: (up, down)),
    "einsum": lambda up, down: (up.T, down.T),
}


def matrices(model):
    return [weight for weight in model.blocks[0].ffn.parameters() if weight.ndim > 1]


def train_briefly(model):
    optimizer, x = Optimizer(model, model.config.optim, torch.float32), tokens(4, 17)
    for _ in range(3):
        model.zero_grad()
        loss = model(x[:, :-1], x[:, 1:])[0].mean()
        loss.backward()
        optimizer.step(torch.tensor(0.02), torch.tensor(0.0))
    return loss.item()


def twin_of(built_in, other, arrange):
    with torch.no_grad():
        for weight, value in zip(matrices(other), arrange(*matrices(built_in)), strict=True):
            weight.copy_(value.reshape(weight.shape))
    return other


@pytest.mark.parametrize("recipe", ["optim=muon", "optim=adamw arch.init=gpt2 arch.base_width=16"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_of_gelu_is_treated_as_the_built_in(make, name, recipe):
    settings = *recipe.split(), "model.n_layers=1", "ffn.bias=true", "ffn.match=none", "optim.weight_decay=0.1"
    built_in = GPT(make(*settings, f"ffn.bias={name == 'hf_gpt2'}"), 257)
    other = GPT(make(*settings, WRITTEN, f"ffn={name}"), 257)
    assert [w.std().item() for w in matrices(other)] == pytest.approx(
        [w.std().item() for w in matrices(built_in)], rel=0.06
    )
    twin_of(built_in, other, SPELLINGS[name])
    assert train_briefly(other) == pytest.approx(train_briefly(built_in), abs=1e-4)
    assert not treatment_notes(other)


def test_fusing_gate_and_up_changes_no_update(make):
    settings = "model.n_layers=1", "ffn.hidden=16"  # which makes the fused matrix square
    built_in, fused = GPT(make(*settings, "ffn=swiglu"), 257), GPT(make(*settings, WRITTEN, "ffn=fused"), 257)
    twin_of(built_in, fused, lambda gate, up, down: (torch.cat([gate, up]), down))
    assert train_briefly(fused) == pytest.approx(train_briefly(built_in), abs=1e-4)


def roles(model):
    prefix = "blocks.0.ffn."
    found = {name.removeprefix(prefix): role for name, role in model.roles.items() if name.startswith(prefix)}
    return {name: (role.use.kind, role.use.fan_in, role.use.output, role.optimizer) for name, role in found.items()}


def test_factors_gates_tables_and_what_is_left_alone(make):
    model = GPT(make(WRITTEN, "ffn=factored", "ffn.hidden=24"), 257)
    assert roles(model) == {
        "a": ("matrix", 24, False, "muon"),
        "b": ("matrix", 4, True, "muon"),
        "eye": ("frozen", 0, False, None),
        "threshold": ("bias", 0, False, "adamw"),
        "up.weight": ("matrix", 32, False, "muon"),
        "valve.weight": ("matrix", 32, False, "muon"),
        "valve.bias": ("bias", 0, False, "adamw"),
    }
    ffn = model.blocks[0].ffn
    assert torch.equal(ffn.eye, torch.eye(32)) and (ffn.threshold == -0.5).all() and not ffn.valve.bias.any()
    assert roles(GPT(make(WRITTEN, "ffn=memory"), 257)) == {
        "keys": ("matrix", 32, False, "muon"),
        "values": ("embedding", 0, False, "adamw"),
    }
    assert roles(GPT(make(WRITTEN, "ffn=by_token"), 257))["down.weight"][2]
    assert roles(GPT(make(WRITTEN, "ffn=hf_mixtral", "ffn.hidden=24"), 257)) == {
        "gate.weight": ("matrix", 32, False, "muon"),
        "experts.gate_up_proj": ("matrix", 32, False, "muon"),
        "experts.down_proj": ("matrix", 24, True, "muon"),
    }


def test_a_role_that_cannot_be_told_is_named_and_never_left_uninitialised(make, cli, tiny):
    with pytest.raises(InputError, match="leaves a uninitialised"):
        GPT(make(WRITTEN, "ffn=elementwise"), 257)
    assert "The role of a cannot be told" in cli("params", *tiny, WRITTEN, "ffn=elementwise")[1]


@pytest.mark.parametrize("ffn", ["ffn=zeroed", "ffn=moe ffn.expert=zeroed"])
def test_reset_parameters_has_the_last_word_and_is_seeded(make, ffn):
    first, again, other = (GPT(make(WRITTEN, *ffn.split(), f"seed={seed}"), 257).state_dict() for seed in (0, 0, 1))
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    for name in first:
        assert "ffn" not in name or "down" not in name or not first[name].any()
        assert "up.weight" not in name or (
            first[name][0].std() > 0.5 and not torch.equal(first[name][0], other[name][0])
        )


def test_values_set_in_init_are_not_redrawn_in_silence(make):
    with pytest.raises(InputError, match="gives down.weight values"):
        GPT(make(WRITTEN, "ffn=zeroed_too_soon"), 257)


@pytest.mark.parametrize("name", [*BUILT_IN_FFNS, "twice", "tied", "memory", "conv", "hf_llama", "hf_mixtral"])
def test_flops_equal_torchs_count_and_are_matched(make, name):
    config = make(WRITTEN, f"ffn={name}", "ffn.match=flops", "model.n_layers=1")
    ffn = GPT(config, 257).blocks[0].ffn
    with FlopCounterMode(display=False) as counter:
        ffn(torch.randn(3, 16, 32))
    assert counter.get_total_flops() == 48 * measure(config, 257).flops["ffn"]
    assert counter.get_total_flops() == pytest.approx(48 * 4 * 32 * 128 * (name != "none"), rel=0.025)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hf_llama", "hf_mixtral", "memory"])
def test_wrapped_blocks_learn(make, name):
    folder = run(
        make(WRITTEN, f"ffn={name}", "train.steps=50", "optim.lr=0.02", "train.eval_every=0", "precision=bf16")
    )
    assert folder.result.val_loss < 1.5 and folder.probes


def test_params_prints_the_table(cli, tiny):
    (line,) = [line for line in cli("params", *tiny, WRITTEN, "ffn=stacked")[1].splitlines() if "ffn.b " in line]
    std = f"{1 / math.sqrt(2 * 128) / 2:.3g}"
    assert line.split() == [
        "blocks.*.ffn.b",
        "1",
        "x",
        "32",
        "x",
        "128",
        "output",
        "matrix",
        "128",
        std,
        "muon",
        "1",
        "2",
    ]
