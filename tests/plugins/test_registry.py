from pathlib import Path

import pytest
import torch

from helpers import run
from mini_transformer import GPT, InputError, PlainFFN, load_run, register_ffn

OWN = """
import torch
from torch import nn
from mini_transformer import register_ffn

SCALE = 1.0

@register_ffn("deep")
class Deep(nn.Module):
    def __init__(self, d_model, hidden, bias):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(d_model, hidden, bias), nn.Tanh(), nn.Linear(hidden, hidden, bias), nn.Tanh(),
            nn.Linear(hidden, d_model, bias),
        )
        self.gain = nn.Parameter(torch.rand(d_model))

    def forward(self, x):
        return SCALE * self.gain * self.net(x)
"""
DEEP = "ffn=deep", "ffn.module=own.py"


def test_a_users_variant_is_matched_initialised_counted_probed_and_loaded(make, monkeypatch):
    Path("own.py").write_text(OWN)
    folder = run(make(*DEEP))
    hidden = folder.result.ffn_hidden
    assert folder.result.params["ffn"] == 2 * (64 * hidden + hidden**2 + 32) == pytest.approx(2 * 8192, rel=0.01)
    assert folder.probes[0]["max_activation"] <= 1
    first, again = (GPT(make(*DEEP, "arch=gpt2"), 257).blocks[0].ffn for _ in range(2))
    torch.testing.assert_close(first.state_dict(), again.state_dict(), rtol=0, atol=0)
    assert first.net[4].weight.std().item() == pytest.approx(0.01, rel=0.1)
    path = folder.path.resolve()
    monkeypatch.chdir(path)
    assert type(load_run(path).model.blocks[0].ffn).__name__ == "Deep"


def test_the_folder_follows_the_variants_code_but_not_its_comments(make):
    folders = []
    for source in OWN, OWN.replace("self.net(x)", "self.net( x )  # a note"), OWN.replace("SCALE = 1.0", "SCALE = 2.0"):
        Path("own.py").write_text(source)
        folders.append(run(make(*DEEP, "train.steps=1")).path)
    assert folders[0] == folders[1] != folders[2]


def test_a_users_variant_can_be_an_expert(make):
    Path("own.py").write_text(OWN)
    assert run(make("ffn=moe", "ffn.expert=deep", "ffn.module=own.py", "train.steps=2")).result.status == "finished"


@pytest.mark.parametrize("mixed", ["x - x.mean(1, keepdim=True)", "x + x.roll(-1, 1)"])
def test_a_variant_that_looks_ahead_is_refused(make, mixed):
    Path("own.py").write_text(OWN.replace("self.net(x)", f"self.net({mixed})"))
    with pytest.raises(InputError, match="looks ahead"):
        run(make(*DEEP))


def test_a_built_in_name_cannot_be_taken():
    with pytest.raises(InputError, match="built-in"):
        register_ffn("relu")(type("Mine", (PlainFFN,), {"__module__": "mine"}))


def test_a_broken_module_is_named(cli):
    Path("own.py").write_text("import no_such_package")
    status, _, error = cli("params", *DEEP)
    assert status == 2 and "own.py" in error and "no_such_package" in error
