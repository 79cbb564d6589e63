"""Whole studies: early stopping, cells, ladders, the user's code, and the folder."""

import json
import re
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

from helpers import WRITTEN, rows
from mini_transformer import InputError, PlainFFN, compare, load_study, register_ffn
from mini_transformer.report import figures, prose, tables
from mini_transformer.report.derived import Ladder
from mini_transformer.report.methods import methods as write_methods

OWN = """from mini_transformer import PlainFFN, register_ffn
@register_ffn("own")
class Own(PlainFFN):
    def activation(self, x):
        return x.relu()
"""


def seeds_of(study):
    return {arm.name: len(arm.losses) for arm in study.arms}


def test_only_undecided_arms_get_more_seeds_and_the_table_adds_up(fake_study):
    Path("s.yaml").write_text(
        "variants: {gelu:, frozen: {optim.lr: 1e-9}, twin: {ffn: gelu}, narrow: {ffn.ratio: 3.9}}\nmargin: 0.001"
    )
    settings = "study=s.yaml", "study.seeds=3", "study.dir=s"
    first = fake_study(*settings, "study.max_seeds=6")
    assert [arm.difference.verdict for arm in first.arms] == ["baseline", "worse", "no verdict", "inconclusive"]
    assert seeds_of(first) == {"gelu": 6, "frozen": 3, "twin": 3, "narrow": 6}
    assert (
        "narrow: Any benefit is under" in " ".join(prose.findings(first))
        and "same result as gelu" in first.results[2]["reason"]
    )
    header, (_, frozen, *_) = tables.main_table(first)
    cells = dict(zip(header, frozen))
    means = [np.mean([arm.losses[seed] for seed in (1, 2, 3)]) for arm in first.arms[:2]]
    shown = cells["Baseline, same seeds"], cells["Test loss (sd)"].split()[0], cells["Difference"]
    assert list(map(float, shown)) == pytest.approx([*means, means[1] - means[0]], abs=5e-5)
    assert json.loads(Path("s/study.json").read_text())["looks"] == [3, 4, 6]
    assert fake_study(*settings, "study.max_seeds=6").results == first.results


def test_each_cell_has_its_own_baseline_even_on_other_text(fake_study, text_file):
    Path("other.txt").write_text(text_file.read_text()[::-1])
    found = fake_study(
        "study.variants=[gelu,relu,silu]", f"study.across.data.path=['{text_file}',other.txt]", "study.dir=s"
    )
    assert list(found.baselines) == ["path=sentences.txt", "path=other.txt"]
    for cell in found.baselines:
        expected = compare({arm.label: arm.losses.values() for arm in found.in_cell(cell)}, "gelu")["relu"]
        (row,) = [row for row in rows("s/results.csv") if row["variant"] == f"relu {cell}"]
        assert (float(row["low"]), float(row["high"]), row["cell"]) == (expected.low, expected.high, cell)
    assert Path("s/figures/gap_by_cell.pdf").exists() and "training data" not in " ".join(found.cautions)
    assert load_study("s", "relu path=other.txt").baseline.name == "relu path=sentences.txt"
    for verdicts, said in (("better", "better"), "holds in all 2 cells"), (("better", "worse"), "changes sign"):
        for arm, verdict in zip(found.by_label["relu"], verdicts):
            arm.difference.verdict = verdict
        assert said in prose.headline(found)


def test_no_arm_gets_a_verdict_unless_the_baseline_beats_the_control(study):
    Path("s.yaml").write_text("variants: {gelu:, frozen: {optim.lr: 1e-9}, linear:}\nseeds: 3")
    found = study("study=s.yaml", "study.seeds=3")
    assert found.results[1]["low"] > 0 and [row["verdict"] for row in found.results[1:]] == ["no verdict"] * 2
    assert prose.headline(found) == f"{found.results[1]['reason']} That is at 41.2k parameters and 384 tokens."
    assert prose.headline(found).startswith("Too short to tell: gelu does not beat linear, which has no nonlinearity.")
    Path("s.yaml").write_text("variants: {gelu:, frozen: {optim.lr: 1e-9}, linear: {optim.lr: 1e-9}}")
    assert [row["verdict"] for row in study("study=s.yaml", "study.seeds=3").results[1:]] == ["worse"] * 2


def test_a_check_in_other_settings_is_no_challenger(fake_study):
    fake_study("study.variants=[gelu,relu]", "study.across.optim.clip=[1,0.1]", "study.report=false")
    assert fake_study("study.variants=[gelu,relu]", "study.report=false").record.replicate_from is None
    assert fake_study("study.variants=[gelu,silu]", "study.report=false").record.replicate_from == 3


def test_a_ladder_and_a_further_rung(study, capsys):
    settings = "study.variants=[gelu,linear]", "study.lrs=[0.02,0.04]", "study.extend=0", "study.tokens_per_param=0.04"
    lower_rungs = study(*settings, "study.ladder=[12,16,24]", "study.report=false")
    assert prose.headline(lower_rungs).startswith("Too short to tell")
    assert "Rung" in capsys.readouterr().out
    found = study(*settings, "study.ladder=[12,16,24,32]")
    assert set(re.findall(r"(d_model=\d+) \((?:tune|confirm)", capsys.readouterr().out)) == {"d_model=32"}
    top, below = found.baselines["d_model=32"], found.baselines["d_model=24"]
    assert [(arm.config.model.n_layers, arm.config.model.n_heads) for arm in found.baselines.values()] == [
        (1, 1),
        (1, 1),
        (2, 2),
        (2, 2),
    ]
    assert top.config.train.steps == round(0.04 * (top.params["non_embedding"] + 32 * 257) / 64)
    assert [trial.lr for trial in top.stage("tune")] == pytest.approx(
        [below.row["lr"] * k for k in (0.5, 1, 2)], rel=0.01
    )
    assert all(arm.tokens == found.baselines[arm.cell].tokens for arm in found.arms)
    withheld = [row for row in rows(found.folder / "ladder.csv") if row["verdict"] == "no verdict"]
    assert withheld and not any(value for row in withheld for key, value in row.items() if "multiplier" in key)
    for arm in found.arms:  # the multipliers, had the control been beaten
        arm.difference.verdict = arm.difference.verdict.replace("no verdict", "inconclusive")
    table = Ladder(found).rows
    base, arm = (
        [[float(row[key]) for key in ("flops", "loss_mean", "multiplier")] for row in part]
        for part in (table[:4], table[4:])
    )
    flops, losses, _ = np.array(base).T
    by_interpolation = np.exp(np.interp(-arm[1][1], -losses, np.log(flops))) / arm[1][0]
    assert arm[1][2] == pytest.approx(by_interpolation, rel=0.1)
    figure = figures.draw_all(found)["ladder_loss"]
    assert not any("$" in label.get_text() for label in figure.axes[0].get_xticklabels(which="both"))
    page = (found.folder / "report.html").read_text()
    assert "Too short to tell: gelu d_model=12 does not beat linear" in page  # `linear` is a control
    assert "the lower rungs predict a loss" in page
    assert all((found.folder / name).exists() for name in ("ladder.tex", "figures/ladder_multiplier.pdf"))


def test_a_ladders_progress_is_its_share_of_the_compute(fake_study, monkeypatch):
    shown = {}
    bar = nullcontext(lambda done, runs: shown.setdefault(runs.partition(",")[0], done))
    monkeypatch.setattr("mini_transformer.study.conduct.progress", lambda *_: bar)
    settings = "study.variants=[gelu]", "study.lrs=0.02", "study.seeds=1", "study.workers=1"
    found = fake_study(*settings, "study.ladder=[8,24]", "study.tokens_per_param=0.1")
    small, large = (float(row["flops"]) for row in rows(found.folder / "ladder.csv"))
    assert (
        shown["1 of about 2 runs"] == round(1000 * small / (small + large)) < 200 and shown["2 of about 2 runs"] == 1000
    )


def test_with_mup_a_ladder_may_tune_its_lowest_rung_only(fake_study):
    settings = "study.variants=[gelu]", "study.lrs=[0.02,0.04]", "study.ladder=[8,16]", "study.tokens_per_param=0.05"
    with pytest.raises(InputError, match="arch.base_width"):
        fake_study(*settings, "study.tune_rungs=1")
    found = fake_study(*settings, "study.tune_rungs=1", "arch.base_width=8", "study.seeds=1")
    low, high = found.arms
    assert low.stage("tune") and not high.stage("tune") and high.row["lr"] == low.row["lr"]
    assert "Only the lowest rungs were tuned" in " ".join(found.cautions) and "carried over" in write_methods(found)


def test_a_class_from_a_notebook_and_one_that_looks_ahead(study):
    @register_ffn("typed")
    class Typed(PlainFFN):
        def activation(self, x):
            return x.relu()

    Path("s.yaml").write_text(json.dumps({"variants": {"relu": None, "typed": None, "peeks": [WRITTEN]}}))
    with pytest.raises(InputError, match="Runs that failed: 2"):
        study("study=s.yaml", "study.dir=s")
    found = load_study("s")
    assert [(row["variant"], row["diff"]) for row in found.results] == [("relu", None), ("typed", 0)]
    assert "peeks gets no verdict: a run of it was refused. ffn=peeks looks ahead" in found.cautions[0]


def test_two_modules_with_one_name_are_two_arms(study):
    Path("a.py").write_text(OWN)
    Path("b.py").write_text(OWN.replace("relu", "tanh"))
    Path("s.yaml").write_text("variants: {relu:, a: {ffn: own, ffn.module: a.py}, b: {ffn: own, ffn.module: b.py}}")
    _, a, b = study("study=s.yaml").results
    assert a["diff"] == 0 != b["diff"]


def test_saving_the_file_midway_changes_nothing(study):
    """The module rewrites itself whenever it is run."""
    Path("own.py").write_text(OWN + f"open(__file__, 'w').write({OWN.replace('relu', 'tanh')!r})\n")
    assert study("study.variants=[relu,own]", "ffn.module=own.py").results[1]["diff"] == 0


def test_a_study_with_other_arms_leaves_the_first_report(fake_study, capsys):
    first = fake_study("study.variants=[relu,gelu]").folder
    report = (first / "report.html").read_bytes()
    capsys.readouterr()
    second = fake_study("study.variants=[relu,silu]").folder
    assert second != first and (first / "report.html").read_bytes() == report
    assert "relu (confirm" not in capsys.readouterr().out and fake_study("study.variants=[relu,silu]").folder == second
    fake_study("study.variants=[relu]", f"study.dir={first}")
    assert (first / "earlier/1/report.html").read_bytes() == report and list(
        seeds_of(load_study(first / "earlier/1"))
    ) == ["relu", "gelu"]


def test_a_users_own_files_are_never_replaced(fake_study, cli):
    Path("paper").mkdir()
    Path("paper/table.tex").write_text("mine")
    with pytest.raises(InputError, match="table.tex is not from a report"):
        fake_study("study.variants=[relu]", "study.dir=paper")
    fake_study("study.variants=[relu]", "study.dir=s")
    assert cli("report", "s", "--out=paper")[0] == 2 and Path("paper/table.tex").read_text() == "mine"
    Path("s/table.tex").write_text("edited")
    assert cli("report", "s")[0] == cli("report", "s")[0] == 0
    assert [path.read_text() for path in Path("s/earlier").glob("*/table.tex")] == ["edited"]
