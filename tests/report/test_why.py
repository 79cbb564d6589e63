import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from helpers import rows, scramble, tokens
from mini_transformer import GPT, load_run, load_study, register_ffn
from mini_transformer.monitor.probes import middle_nonlinearity
from mini_transformer.report import figures, prose, tables
from mini_transformer.report.derived import gaps_by_token

OWN = """
import torch
from torch import nn
from mini_transformer import register_ffn

@register_ffn("leaky")
class Leaky(nn.Module):
    def __init__(self, dim, hidden, k=1.0):
        super().__init__()
        self.a, self.b, self.k = nn.Linear(dim, hidden), nn.Linear(hidden, dim), k
        self.slope = nn.Parameter(torch.full((hidden,), 0.25))

    def forward(self, x):
        x = self.a(x)
        return self.b(torch.where(x > 0, self.k * x, self.slope * x))
"""


class Fused(nn.Module):
    def __init__(self, dim, hidden):
        super().__init__()
        self.both, self.out = nn.Parameter(torch.randn(dim, 2 * hidden)), nn.Parameter(torch.randn(hidden, dim))

    def forward(self, x):
        up, gate = (x @ self.both).chunk(2, -1)
        return (up * gate.tanh()) @ self.out


class Deep(nn.Sequential):
    def __init__(self, dim, hidden):
        super().__init__(nn.Linear(dim, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ELU(), nn.Linear(hidden, dim))


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("gelu", F.gelu),
        ("swiglu", F.silu),
        ("relu2", lambda x: x.relu() ** 2),
        ("fused", torch.tanh),
        ("deep", F.elu),
        ("moe", None),
        ("none", None),
    ],
)
def test_the_function_is_found_however_it_is_spelled(make, name, function):
    register_ffn("fused")(Fused), register_ffn("deep")(Deep)
    curve = middle_nonlinearity(scramble(GPT(make(f"ffn={name}"), 257)).eval(), tokens(4, 16))
    if function is None:
        assert curve is None
        return
    for line in "low", "median", "high":
        assert curve[line] == pytest.approx(function(torch.tensor(curve["x"])).tolist(), abs=1e-3)
    assert 0.99 < sum(curve["share"]) <= 1


def test_a_report_explains_a_variant_that_it_has_never_seen(study, cli):
    Path("own.py").write_text(OWN)
    arms = "study.variants={gelu: {ffn: gelu}, et al. Leaky: {ffn: leaky}}", "ffn.module=own.py", "study.extend=0"
    found = study(*arms, "study.tune.ffn.options.k=[1,2]", "study.dir=s", "study.report=false")
    base, arm = found.arms

    for row in rows("s/learned.csv"):
        (trial,) = [trial for trial in arm.finished if trial.seed == int(row["seed"])]
        stored = load_file(trial.folder.path / "model.safetensors")[row["tensor"]].double()
        ends = [float(row[f"end_{key}"]) for key in ("mean", "least", "most")]
        assert ends == [stored.mean(), stored.min(), stored.max()] and float(row["start_mean"]) == 0.25 != ends[0]
    assert len(rows("s/learned.csv")) == 4

    first = arm.finished[0].folder
    curve, slopes = first.details["nonlinearity"], load_file(first.path / "model.safetensors")["blocks.1.ffn.slope"]
    assert curve["low"][0] == pytest.approx(np.quantile(slopes, 0.9) * curve["x"][0], rel=1e-4)

    for kind in "frequency", "position":
        _, sizes, gaps, _ = zip(*gaps_by_token(arm, base, kind))
        assert np.average(gaps, weights=sizes) == pytest.approx(arm.difference.diff, abs=1e-6)
    loaded = load_run(base.finished[0].folder.path)
    inputs, targets = loaded.tokens()
    at_first = F.cross_entropy(loaded.model(inputs)[:, 0], targets[:, 0]).item()
    assert loaded.details["by_token"]["position"][0] == {"name": "1", "tokens": 16, "loss": pytest.approx(at_first)}

    assert all(draw(found) for draw in (figures.activations, figures.gap_by_token, figures.loss_option))
    assert figures.loss_flops(found) is None
    assert "The learning rate was not tuned for gelu (0.01), et al. Leaky (0.01)." in prose.table_notes(found)
    assert "holds only at" in " ".join(found.cautions) and "holds only at" not in Path("s/table.tex").read_text()
    assert "control" not in " ".join(found.cautions)
    assert cli("report", "s", "--baseline=et al. Leaky", "--out=other")[0] == 0
    assert "the values tried were k=1, k=2" in (page := Path("other/report.html").read_text())
    assert "mini-transformer report s &#39;--baseline=et al. Leaky&#39; --out=other" in page and "ci_low" not in page
    assert "1 comparisons" not in page

    result = json.loads((first.path / "result.json").read_text())
    assert "Spikes" not in tables.main_table(found)[0]
    (first.path / "result.json").write_text(json.dumps(result | {"events": result["events"] | {"spike": 3}}))
    header, (calm, spiky) = tables.main_table(load_study("s"))
    assert (calm[header.index("Spikes")], spiky[header.index("Spikes")]) == ("0", "3 in 1 of 2 runs")
