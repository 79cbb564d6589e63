"""A user's own norm, attention and optimiser."""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from helpers import ROOT, record, run, stop_at
from mini_transformer import GPT, Attention, InputError, load_run, register_attention, register_norm, register_optimizer
from mini_transformer.config.compose import parse
from mini_transformer.fairness.accounting import sizes_of
from mini_transformer.model.attention import rotary_table, rotate
from mini_transformer.report.methods import methods as write_methods
from mini_transformer.study.spec import load_study_spec

EXAMPLES = "ffn.module=[dyt.py,gated_attention.py,lion.py]"
OWN = """import torch
import torch.nn.functional as F
from torch import nn
from mini_transformer import Attention, register_attention, register_norm, register_optimizer

register_norm("torch_rms")(nn.RMSNorm)
register_optimizer("rmsprop")(torch.optim.RMSprop)
register_attention("subclass")(type("Subclass", (Attention,), {}))

@register_norm("rms")
def rms(width):
    return nn.RMSNorm(width, eps=1e-5)

@register_norm("layer")
def layer(width):
    return nn.LayerNorm(width, bias=False)

@register_optimizer("copy")
def copy(parameters, lr):
    return torch.optim.AdamW(parameters, lr, betas=(0.9, 0.95), weight_decay=0)

@register_attention("plain")
class Plain(nn.Module):
    causal = True
    def __init__(self, d_model, n_heads):
        super().__init__()
        self.n_heads = n_heads
        self.query, self.key, self.value, self.out = (nn.Linear(d_model, d_model, bias=False) for _ in range(4))
    def forward(self, x, rotate):
        layers = self.query, self.key, self.value
        q, k, v = (layer(x).unflatten(-1, (self.n_heads, -1)).transpose(1, 2) for layer in layers)
        mixed = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=self.causal)
        return self.out(mixed.transpose(1, 2).flatten(2))

@register_attention("peeks")
class Peeks(Plain):
    causal = False

@register_optimizer("awkward")
class Awkward(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "turns": 0})
        self.calls = 0
    def step(self):
        self.calls += 1
        for group in self.param_groups:
            group["turns"] += 1
            for weight in group["params"]:
                state = self.state[weight]
                state["sum"] = state.get("sum", 0) + weight.grad.double() / 3
                weight -= group["lr"] * state["sum"].float().tanh() / (self.calls + group["turns"]) ** 0.5
"""


@pytest.fixture(autouse=True)
def files():
    Path("own.py").write_text(OWN)
    for name in "dyt.py", "gated_attention.py", "lion.py":
        shutil.copy(ROOT / "docs" / "examples" / name, name)


@pytest.mark.parametrize(
    ("shared", "built_in", "copy"),
    [
        ("", "arch.norm=rmsnorm", "arch.norm=rms"),
        ("arch.norm_position=sandwich", "arch.norm=layernorm", "arch.norm=layer"),
        ("arch.init=local arch.bias=true", "arch.attention=standard", "arch.attention=subclass"),
        ("arch.qk_norm=false arch.base_width=16", "arch.attention=standard", "arch.attention=plain"),
        ("optim.weight_decay=0.1", "optim.name=adamw", "optim.name=copy"),
    ],
)
def test_a_copy_of_a_built_in_part_ties_with_it(make, shared, built_in, copy):
    ours, theirs = (run(make(*shared.split(), one, "ffn.module=own.py", "train.steps=8")) for one in (built_in, copy))
    assert [row["loss"] for row in theirs.metrics] == pytest.approx([row["loss"] for row in ours.metrics], abs=1e-4)
    assert (theirs.result.params, theirs.result.flops) == (ours.result.params, ours.result.flops)
    assert not theirs.result.ffn_treatment["notes"]


@pytest.mark.parametrize("where", ["a file", "this program"])
def test_torchs_own_classes_work_as_they_are(make, where):
    if where == "this program":
        register_norm("torch_rms")(nn.RMSNorm)
        register_optimizer("rmsprop")(torch.optim.RMSprop)
    module = ["ffn.module=own.py"] if where == "a file" else []
    config = make("arch.norm=torch_rms", "optim.name=rmsprop", "optim.lr=0.003", *module)
    folder = run(config)
    assert folder.result.val_loss < folder.metrics[0]["loss"] - 1 and run(config).path == folder.path
    assert type(load_run(folder.path).model.norm) is nn.RMSNorm


def test_roles_come_from_the_trace_and_the_rest_starts_the_same(make, cli, tiny):
    chosen = EXAMPLES, "arch.norm=dyt", "arch.attention=gated"
    plain, model = GPT(make(), 257), GPT(make(*chosen), 257)
    ours = dict(model.named_parameters())
    assert all(torch.equal(weight, ours[name]) for name, weight in plain.named_parameters())
    gate, alpha = model.roles["blocks.1.attention.gate.weight"], model.roles["norm.alpha"]
    assert (gate.optimizer, gate.use.output, alpha.optimizer, model.norm.alpha.item()) == ("muon", False, "adamw", 0.5)
    assert ours["blocks.1.attention.gate.weight"].std().item() == pytest.approx(64**-0.5, rel=0.1)
    assert sizes_of(model).flops["attention"] - sizes_of(plain).flops["attention"] == 2 * (2 * 32 * 32)
    out = cli("params", *tiny, *chosen, "optim.name=lion")[1]
    assert "attention.gate.weight" in out and "norm.alpha" in out and "lion" in out and "muon" not in out


def test_a_part_keeps_the_values_of_its_design_and_is_told_if_it_has_no_positions(make, cli, tiny):
    @register_attention("silent")
    class Silent(nn.Linear):
        def __init__(self, d_model, n_heads):
            super().__init__(d_model, d_model)
            nn.init.zeros_(self.weight)
            nn.init.constant_(self.bias, 3.0)

    attention = GPT(make("arch.attention=silent"), 257).blocks[0].attention
    assert not attention.weight.any() and (attention.bias == 3).all()
    assert "takes no `rotate`" in cli("params", *tiny, "arch.attention=silent")[1]


def test_every_kind_of_part_gets_its_arguments_by_name(make, cli):
    @register_norm("deep")
    class Deep(nn.LayerNorm):
        def __init__(self, width, eps=0.5, *, n_layers, layer, bias):
            super().__init__(width, eps + layer / n_layers, bias=bias)

    @register_attention("deep")
    class Late(Attention):
        def __init__(self, d_model, n_heads, layer):
            super().__init__(d_model, n_heads)
            self.layer = layer

    folder = run(make("arch.norm=deep", "arch.attention=deep", "train.steps=1"))
    model = load_run(folder.path).model
    assert [norm.eps for norm in (*(block.ffn_norm for block in model.blocks), model.norm)] == [0.5, 1, 1.5]
    assert model.norm.bias is None and [block.attention.layer for block in model.blocks] == [0, 1]
    assert cli("export", folder.path, "out", "--with-code")[0] == 0  # which requires the same logits


def test_each_layer_of_an_attention_has_its_own_roles_and_flops(make):
    @register_attention("gated_later")
    class GatedLater(Attention):
        def __init__(self, d_model, n_heads, layer):
            super().__init__(d_model, n_heads)
            self.gate = nn.Linear(d_model, d_model, bias=False) if layer else nn.Identity()

        def forward(self, x, rotate):
            return super().forward(x, rotate) * self.gate(x).sigmoid()

    plain, model = GPT(make(), 257), GPT(make("arch.attention=gated_later"), 257)
    assert model.roles["blocks.1.attention.gate.weight"].optimizer == "muon"
    assert sizes_of(model).flops["attention"] - sizes_of(plain).flops["attention"] == 2 * 32 * 32


@pytest.mark.parametrize("width", [2, 6, 16, 24])
def test_rotate_takes_any_even_width(width):
    x, table = torch.randn(2, 3, 5, width, generator=torch.Generator().manual_seed(0)), rotary_table(5, 16, "cpu")
    angle = torch.arange(5.0).double()[:, None] * 10_000 ** (-torch.arange(0, width, 2).double() / width)
    turned = torch.complex(*x.double().chunk(2, -1)) * torch.exp(1j * angle)
    torch.testing.assert_close(rotate(x, table), torch.cat([turned.real, turned.imag], -1).float())
    with pytest.raises(ValueError, match="even width, and not 1"):
        rotate(x[..., :1], table)


class OverTheBatch(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.mT).mT


class StoredTable(Attention):
    def forward(self, x, rotate):
        self.register_buffer("table", torch.ones(x.shape[1], 1))
        return super().forward(x, rotate) * self.table


class FixedRate(torch.optim.SGD):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data -= self.defaults["lr"] * weight.grad


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ("ffn.module=own.py arch.attention=peeks ffn=none", "arch.attention=peeks looks ahead"),
        ("arch.norm=batch", "arch.norm=batch looks ahead"),
        ("optim.name=fixed", "optim.name=fixed ignores the schedule"),
        ("optim.name=lbfgs", "optim.name=lbfgs cannot take a step"),
        ("arch.norm=linear", r"(?s)Nothing fills `out_features` of arch.norm=linear.*@register_norm"),
        ("arch.norm=no_width", "has `eps` where it is given its sizes"),
        ("arch.norm=axis", "has `dim` where it is given its sizes"),
        ("arch.norm=power", "has `p` where it is given its sizes"),
        ("arch.attention=stored_table", "builds or resizes `table` as it runs.* persistent=False"),
        ("ffn.module=own.py arch.attention=plain arch.init=local", "Subclass that"),
        ("ffn.module=own.py arch.norm=rmss", "Unknown arch.norm 'rmss'. Did you mean 'rms'"),
        ("ffn.module=[own.py,twin.py] arch.norm=rms", "both register arch.norm=rms"),
    ],
)
def test_refusals(make, settings, said):
    shutil.copy("own.py", "twin.py")
    register_norm("batch")(OverTheBatch)
    register_norm("linear")(nn.Linear)
    register_norm("no_width")(lambda eps=1e-6: nn.Identity())
    register_norm("axis")(lambda dim=-1: nn.Identity())
    register_norm("power")(lambda p=2: nn.Identity())
    register_attention("stored_table")(StoredTable)
    register_optimizer("fixed")(FixedRate)
    register_optimizer("lbfgs")(torch.optim.LBFGS)
    with pytest.raises(InputError, match=said):
        run(make(*settings.split()))


@pytest.mark.parametrize("name", ["lion", "rmsprop", "awkward"])
def test_an_optimiser_resumes_to_the_same_bytes(make, name, capsys):
    settings = "ffn.module=[own.py,lion.py]", f"optim.name={name}", "optim.lr=0.001", "train.cuda_graph=true"
    stop_at(config := make(*settings, "train.steps=8", "run_dir=stopped"), 3)
    assert record(run(config).path) == record(run(make(*settings, "train.steps=8")).path)
    out = " ".join(capsys.readouterr().out.split())
    assert "Resuming from step 3" in out and f"without a CUDA graph: optim.name={name}" in out


def test_an_edit_retrains_the_runs_that_use_that_file(make):
    def folders():
        choices = "arch.norm=rms", "arch.norm=dyt"
        return [run(make("ffn.module=[dyt.py,own.py]", choice, "train.steps=1")).path for choice in choices]

    before = folders()
    Path("own.py").write_text(OWN.replace("(0.9, 0.95)", "(0.8, 0.95)"))
    assert [now == was for now, was in zip(folders(), before)] == [False, True]


@pytest.mark.parametrize(
    ("arm", "why_not"),
    [
        ("arch.attention: gated", None),
        ("arch.attention: plain", "a subclass of Attention"),
        ("arch.norm: dyt", "differ in arch.norm"),
        ("optim.name: lion", "only Muon"),
    ],
)
def test_the_local_start_is_for_all_arms_or_none(arm, why_not):
    Path("s.yaml").write_text(f"variants: {{gelu: , other: {{{arm}}}}}\nlrs: [0.01, 0.02, 0.04]")
    spec = load_study_spec(parse(["study=s.yaml", EXAMPLES.replace("]", ",own.py]"), "arch.init=local"]))
    assert {arm.config.arch.init for arm in spec.arms} == {"fan_in" if why_not else "local"}
    assert (why_not or "None") in str(spec.random_start)
    assert spec.arms[1].lrs == ([2e-5, 2e-4, 2e-3, 0.02, 0.2] if "lion" in arm else [0.01, 0.02, 0.04])


def test_a_larger_arm_has_no_verdict_unless_it_is_resized(study):
    arms = (
        "gelu: , gated: {arch.attention: gated}, resized: {arch.attention: gated, resize: true}, dyt: {arch.norm: dyt}"
    )
    Path("s.yaml").write_text(f"variants: {{{arms}}}")
    found = study("study=s.yaml", EXAMPLES, "train.steps=2")
    assert [row["reason"] for row in found.results[2:]] == [None, None]
    assert f"{2 * 32 * 32 / 24800:+.1%} non-embedding" in found.results[1]["reason"]
    assert "dyt differs by arch.norm=dyt. It has 5 more non-embedding parameters" in write_methods(found)
    assert "| dyt | arch.norm=dyt |" in (found.folder / "table.md").read_text()
