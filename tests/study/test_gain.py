"""An FFN's gain: what it computes, where it is searched, and what the report says of it."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import rows, scramble, tokens
from mini_transformer import GPT, InputError, PlainFFN, register_ffn
from mini_transformer.fairness.checks import depends_on_gain
from mini_transformer.report import figures, prose
from mini_transformer.report.methods import methods
from mini_transformer.study.spec import load_study_spec

TUNED = "study.lrs=[0.01,0.02,0.04]", "study.tune.ffn.gain=[0.4,1,2.5,6.25]", "study.seeds=4", "study.report=false"


def test_a_gain_is_the_activation_at_another_scale(make):
    @register_ffn("sharp")
    class Sharp(PlainFFN):
        def activation(self, x):
            return F.gelu(2.5 * x) / 2.5

    ours, written = (scramble(GPT(make(setting), 257)) for setting in ("ffn.gain=2.5", "ffn=sharp"))
    torch.testing.assert_close(ours(x := tokens(2, 16)), written(x))
    assert not torch.allclose(scramble(GPT(make(), 257))(x), written(x), atol=1e-3)


class LearnedBend(PlainFFN):
    """It starts as a ReLU."""

    def __init__(self, d_model, hidden, bias):
        super().__init__(d_model, hidden, bias)
        self.bend = nn.Parameter(torch.zeros(1))

    def activation(self, x):
        return F.relu(x) + self.bend * x * x


class Leaky(PlainFFN):
    def activation(self, x):
        return F.dropout(F.leaky_relu(x, 0.3), 0.1, self.training)


def test_the_ffns_that_no_gain_can_change(make):
    register_ffn("bend")(LearnedBend)
    register_ffn("leaky")(Leaky)
    names = "relu linear none leaky gelu reglu relu2 bilinear polynorm moe bend"
    unchanged = [name for name in names.split() if not depends_on_gain(GPT(make(f"ffn={name}"), 1))]
    assert unchanged == ["relu", "linear", "none", "leaky"]
    assert depends_on_gain(GPT(make("ffn.layers=[relu,gelu]"), 1))


@pytest.mark.parametrize(
    ("settings", "searched"),
    [
        ({}, True),
        ({"study.tune.ffn.ratio": [2, 4]}, True),
        ({"study.lrs": 0.04}, False),
        ({"study.lrs": [0.04]}, False),
        ({"study.grid.optim.lr": [0.02, 0.04]}, False),
        ({"ffn.gain": 1}, False),
        ({"study.grid.ffn.gain": [1, 2]}, False),
        ({"study.across.ffn.gain": [1, 2]}, False),
        ({"study": "shazeer2020"}, False),
        ({"study": "larger", "study.lrs": 0.02, "study.tune.ffn.gain": [6.25, 2.5, 0.4]}, True),
    ],
)
def test_where_the_gain_is_searched(settings, searched):
    for arm in load_study_spec({"study": "quick", "study.variants": ["gelu", "silu"]} | settings).arms:
        assert arm.gains == [0.4, 2.5, 6.25] * searched and "gain" not in arm.tuned


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"study.tune.ffn.gain": [0, 1]}, r"study.tune.ffn.gain=0 must be above 0"),
        ({"study.tune.ffn.gain": ["big"]}, "study.tune.ffn.gain"),
        ({"study.tune.ffn.gain": [2], "ffn.gain": 3}, "both set and in study.tune"),
    ],
)
def test_bad_gains_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        load_study_spec({"study": "quick"} | settings)


def test_each_arm_is_judged_at_its_best_gain_and_the_report_says_what_it_cost_as_written(fake_study, capsys):
    settings = "study.variants=[gelu,silu,relu]", *TUNED, "study.margin=0.03", "study.dir=s"
    found = fake_study(*settings)
    for arm, best in zip(found.arms, (1, 3, 1)):
        assert [run.folder.config.ffn.gain for run in arm.finished] == [pytest.approx(best, rel=0.15)] * 4
    others = [(run["variant"], run["gain"]) for run in found.runs if run["stage"] == "tune" and run["gain"] != 1]
    assert others == [(arm, gain) for arm in ("gelu", "silu") for gain in (0.4, 2.5, 6.25)]
    silu = rows("s/results.csv")[1]
    assert silu["verdict"] == "equivalent" and f"| {silu['gain']} |" in Path("s/table.md").read_text()
    (sentence,) = (text for text in prose.findings(found) if "gain" in text)
    said = re.match(r"silu: It is judged at gain (\S+)\. Gain 1 cost it (\S+) in tuning\.", sentence)
    assert said[1] == silu["gain"] and float(said[2]) == pytest.approx(0.014 * (1.585**2 - 0.263**2), abs=0.008)
    assert "for gelu, silu." in methods(found) and "differs by ffn.gain" not in methods(found)
    assert len(figures.loss_gain(found).axes[0].lines) == 4

    capsys.readouterr()
    assert fake_study("study=s/study.yaml", *settings[1:]).results == found.results
    assert "No run needs training" in capsys.readouterr().out


def test_half_lr_takes_each_arms_choice_and_the_luck_of_it(fake_study):
    found = fake_study("study.variants=[gelu,silu]", *TUNED, "study.checks=half_lr")
    for main, half in found.by_label.values():
        assert {trial.stage for trial in half.trials} == {"confirm"} and half.cell == "half_lr"
        assert (half.config.optim.lr, half.config.ffn.gain) == (main.config.optim.lr / 2, main.config.ffn.gain)
    assert half.difference.tuning_error > main.difference.tuning_error  # the loss is steeper there
    assert not found.cautions[1:] and "half the learning rate" in methods(found)
