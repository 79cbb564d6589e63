import pytest
import torch

from helpers import tokens
from mini_transformer import GPT
from mini_transformer.monitor.probes import probe, snapshot


def probed(model, before=None):
    x, blocks = tokens(16, 17), model.blocks
    before = before or [snapshot(block.ffn) for block in blocks]
    return probe(model, x[:, :-1], x[:, 1:], [[block.ffn.down] for block in blocks], before)


@pytest.mark.parametrize("name", ["relu", "gelu", "swiglu", "bilinear"])
def test_planted_dead_units_count_the_same_in_every_variant(make, name):
    model = GPT(make(f"ffn={name}", "ffn.hidden=40"), 257)
    model.blocks[1].ffn.up.weight.data[:10] = 0
    assert [layer["dead_units"] for layer in probed(model)] == [0, 0.25]


def test_gate_saturation(make):
    model = GPT(make("ffn=glu"), 257)
    model.blocks[1].ffn.gate.weight.data *= 1e4
    assert [layer["gate_saturation"] for layer in probed(model)] == pytest.approx([0, 1], abs=0.01)
    assert probed(GPT(make("ffn=relu"), 257))[0]["gate_saturation"] is None


def test_the_figures_equal_a_calculation_by_hand(make):
    model, x = GPT(make("ffn=relu", "arch=gpt2"), 257), tokens(16, 17)
    block = model.blocks[0]
    found = probed(model, [[weight / 1.25 for weight in snapshot(b.ffn)] for b in model.blocks])[0]
    assert all(weight.grad is None for weight in model.parameters())
    stream = model.tokens(x[:, :-1]) + model.positions.weight
    stream = stream + block.attention(block.attention_norm(stream), None)
    hidden = block.ffn.up(block.ffn_norm(stream)).relu()
    model(x[:, :-1], x[:, 1:])[0].mean().backward()
    expected = {
        "sparsity": (hidden <= 0.01 * hidden.square().mean().sqrt()).float().mean(),
        "max_activation": hidden.max(),
        "output_ratio": block.ffn.down(hidden).norm() / stream.norm(),
        "grad_norm": torch.cat([weight.grad.flatten() for weight in block.ffn.parameters()]).norm(),
        "update_ratio": torch.tensor(0.25),
    }
    assert {key: found[key] for key in expected} == pytest.approx({k: v.item() for k, v in expected.items()}, rel=1e-3)


@pytest.mark.parametrize("position", ["pre", "post"])
def test_the_output_ratio_of_a_relu_does_not_depend_on_its_gain(make, position):
    models = [GPT(make("ffn=relu", f"arch.norm_position={position}", f"ffn.gain={gain}"), 257) for gain in (1, 4)]
    plain, scaled = (probed(model, [snapshot(block.ffn) for block in model.blocks])[0] for model in models)
    assert scaled["output_ratio"] == pytest.approx(plain["output_ratio"], rel=1e-4)
    assert scaled["max_activation"] == pytest.approx(4 * plain["max_activation"], rel=1e-4)
