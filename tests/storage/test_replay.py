"""A stored run of a user's variant is reused only while today's code reproduces it."""

import shutil
from pathlib import Path

import pytest
import torch

from helpers import run
from mini_transformer import InputError, load_run
from mini_transformer.analysis.loose_runs import load_runs

pytestmark = pytest.mark.no_shortcuts

SOURCE = """
import functools, os, pathlib, random, runpy, time
import torch, torch.nn.functional as F
from mini_transformer import PlainFFN, register_ffn

STARTED, UNUSED, HERE = time.time(), random.SystemRandom().random(), str(pathlib.Path(__file__).parent)

def read(where):
    return 2.0 if os.environ.get("CHANGED") == where else 1.0

LEAKY = functools.partial(F.leaky_relu, negative_slope=0.1 * read("partial"))
HELPER = runpy.run_path(HERE + "/helper.txt")["helper"]

@register_ffn("own")
class Own(PlainFFN):
    gain = read("attribute")
    tensor_roles = {"up.*": {"lr": read("roles")}}

    def __init__(self, d_model, hidden, bias, shift=read("default")):
        super().__init__(d_model, hidden, bias)
        self.shift, self.late = shift, torch.nn.Parameter(torch.zeros(()))

    def reset_parameters(self):
        self.up.weight.mul_(read("reset"))

    def activation(self, x):
        x = F.dropout(x, 0.1 * read("dropout"), self.training) + (read("backward") - 1) * (x - x.detach())
        x = x.clamp(max=7 * read("threshold")) + 1e4 * self.late.abs().detach() ** 2 * read("trained")
        return self.gain * LEAKY(HELPER(x) + self.shift) / read("forward") + self.late

    def penalty(self, x):
        return 1e-6 * read("penalty") * self.up(x).square().mean()

    def after_step(self):
        self.down.weight.mul_(1 - 1e-5 * read("after_step"))
"""
OWN = "ffn=own", "ffn.module=mine/own.py", "train.steps=3", "model.n_layers=1"
PLACES = "attribute default partial forward penalty reset roles dropout backward threshold after_step trained"


@pytest.fixture(autouse=True)
def project():
    Path("mine").mkdir()
    Path("mine/own.py").write_text(SOURCE)
    Path("mine/helper.txt").write_text("def helper(x): return x")


def test_no_change_returns_an_old_loss(make, monkeypatch):
    paths = [run(make(*OWN)).path]
    for place in PLACES.split():
        monkeypatch.setenv("CHANGED", place)
        paths.append(run(make(*OWN)).path)
        assert paths[-1] not in paths[:-1], place
    assert run(make(*OWN)).path == paths[-1]
    monkeypatch.delenv("CHANGED")
    assert run(make(*OWN)).path == paths[0]
    assert len(load_runs(paths[:4]).record.arms) == 4
    Path("mine/helper.txt").write_text("def helper(x): return -x")
    assert run(make(*OWN)).path not in paths


def test_a_timestamp_a_move_or_another_thread_count_retrains_nothing(make, capsys):
    settings = *OWN, "model.d_model=128", "model.context=128"
    first = run(make(*settings))
    shutil.move("mine", "moved")
    torch.set_num_threads(3)
    try:
        again = run(make(*settings, "ffn.module=moved/own.py"))
    finally:
        torch.set_num_threads(1)
    assert again.path == first.path and "already ended" in capsys.readouterr().out


@pytest.mark.parametrize(("place", "weights"), [("forward", "initial"), ("trained", "final")])
def test_a_named_folder_is_refused_with_the_reason(make, monkeypatch, place, weights):
    loss = run(make(*OWN, "run_dir=run")).result.test_loss
    monkeypatch.setenv("CHANGED", place)
    with pytest.raises(InputError, match=f"with its {weights} weights, today's code does not reproduce the output"):
        run(make(*OWN, "run_dir=run"))
    with pytest.raises(InputError, match="cannot be loaded"):
        _ = load_run("run").model
    assert load_run("run").result.test_loss == loss


def test_a_study_says_what_needs_training_and_trains_only_that(cli, tiny, monkeypatch):
    study = *tiny, *OWN[1:], "study.variants=[gelu,own]", "study.lrs=0.01", "study.seeds=2", "study.workers=1"
    assert "4 runs need training" in cli("study", *study)[1]
    assert "No run needs training" in cli("study", *study)[1]
    monkeypatch.setenv("CHANGED", "trained")
    status, out, _ = cli("study", *study)
    assert status == 0 and "2 runs need training" in out and out.count("validation loss") == 2
