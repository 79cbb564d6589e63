import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from helpers import tokens
from mini_transformer import GPT, load_config
from mini_transformer.config.compose import presets
from mini_transformer.fairness.accounting import measure
from mini_transformer.plugins.registry import BUILT_IN_FFNS


def sizes(*overrides, vocab=50257):
    return measure(load_config(overrides), vocab)


def test_gpt2_small(cli):
    status, out, _ = cli("params", "model=gpt2", "arch=gpt2", "tokenizer.vocab_size=50257")
    assert status == 0
    for figure in "124,439,808", "56,669,184", "85,056,000", "45.54%", "66.63%":
        assert figure in out
    assert sizes("model=gpt2", "arch=gpt2", "arch.bias=false").params["total"] == 124_337_664


def test_nanogpt_cpu():
    assert sizes("experiment=nanogpt_cpu", "data.path=x", vocab=65).params["total"] == 804_096


def test_a_model_of_any_size_can_be_counted():
    llama = ("model.d_model=4096", "model.n_layers=32", "model.n_heads=32", "arch.qk_norm=false")
    assert sizes(*llama, "ffn=swiglu", "ffn.multiple_of=256", vocab=32000).params["total"] == 6_738_415_616


@pytest.mark.parametrize("model", presets("model", None))
@pytest.mark.parametrize("arch", ["modern", "gpt2"])
def test_every_variant_is_matched_within_one_percent(model, arch):
    config = load_config([f"model={model}", f"arch={arch}", "model.n_layers=1"])
    plain = measure(config, 1).params["ffn"]
    for config.ffn.name in set(BUILT_IN_FFNS) - {"none"}:
        found = measure(config, 1)
        assert found.ffn_match_error == found.params["ffn"] / plain - 1 == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize(
    ("overrides", "hidden"),
    [
        ("model.d_model=256", 1024),
        ("model=gpt2", 3072),
        ("model=gpt2 ffn=geglu", 2048),
        ("ffn.ratio=2.5", 320),
        ("model=gpt2 ffn=swiglu ffn.ratio=8/3 ffn.match=none", 2048),
        ("model=gpt2 ffn=swiglu ffn.match=none", 3072),
        ("ffn=swiglu ffn.hidden=100 ffn.multiple_of=64", 100),
        ("ffn.ratio=[1,2,4,8/3]", [128, 256, 512, 341]),
        ("ffn.shared=true", 2048),
        ("ffn.shared=true ffn.match=flops", 512),
    ],
)
def test_widths(overrides, hidden):
    assert sizes(*overrides.split()).ffn_hidden == hidden


@pytest.mark.parametrize("overrides", ["ffn=gelu", "ffn=swiglu", "ffn=moe", "ffn=none", "ffn.shared=true", "arch=gpt2"])
def test_counts_equal_those_of_the_real_model(make, monkeypatch, overrides):
    monkeypatch.setattr("mini_transformer.model.attention.FASTEST_ROWS", 1)  # or masked products would count too
    config = make(overrides)
    model, found = GPT(config, 257), measure(config, 257)
    assert found.params["total"] == sum(tensor.numel() for tensor in model.tensors().values())
    assert found.params["ffn"] == sum(tensor.numel() for name, tensor in model.tensors().items() if ".ffn." in name)
    with FlopCounterMode(display=False) as counter, torch.autocast("cpu", torch.bfloat16):  # attention as products
        model(tokens(1, 16))
    routed_twice = 2 * 2 * 32 * 4 * (overrides == "ffn=moe")  # again for the balance loss
    assert counter.get_total_flops() == 16 * (found.flops["total"] + routed_twice)


def test_moe_counts_total_and_active():
    found = sizes("ffn=moe", "ffn.expert=relu", "ffn.hidden=100", "ffn.experts=8")
    assert found.params["total"] - found.params["active"] == 4 * 6 * 2 * 128 * 100
    assert sizes("ffn=moe", "ffn.match=flops").flops["ffn"] == pytest.approx(sizes().flops["ffn"], rel=0.01)
