from pathlib import Path

import pytest

from helpers import rows
from mini_transformer import InputError
from mini_transformer.report import prose
from mini_transformer.report.methods import methods
from mini_transformer.stats.verdicts import Difference
from mini_transformer.study.spec import load_study_spec

QUICK = {"study": "quick", "study.variants": ["gelu", "relu"]}


def test_each_built_in_check_changes_one_thing():
    spec = load_study_spec(QUICK | {"study.checks": ["adamw", "longer", "wider", "deeper", "random_start"]})
    found = {
        arm.cell: (c.optim.name, c.train.steps, c.model.d_model, c.model.n_layers, c.arch.init)
        for arm in spec.arms
        if (c := arm.config)
    }
    assert found == {
        "main": ("muon", 110, 64, 1, "local"),
        "adamw": ("adamw", 110, 64, 1, "fan_in"),
        "longer": ("muon", 440, 64, 1, "local"),
        "wider": ("muon", 110, 128, 1, "local"),
        "deeper": ("muon", 110, 64, 2, "local"),
        "random_start": ("muon", 110, 64, 1, "fan_in"),
    }
    assert spec.notes == ["The check adamw also starts at random, since the local start serves only Muon."]


def test_a_check_that_changes_nothing_is_left_out():
    spec = load_study_spec(QUICK | {"arch.init": "fan_in", "study.checks": ["random_start", "longer"]})
    assert {arm.cell for arm in spec.arms} == {"main", "longer"} and "random_start is left out" in spec.notes[0]


@pytest.mark.parametrize(
    ("key", "default", "lrs", "gains"), [("ffn.gain", 1, [0.025, 0.05, 0.1], []), ("optim.lr", 0.01, [0.01], [])]
)
def test_a_check_may_hold_a_tuned_setting_at_its_default(key, default, lrs, gains):
    spec = load_study_spec(QUICK | {f"study.checks.untuned.{key}": default})
    assert [(arm.lrs, arm.gains) for arm in spec.arms if arm.cell == "untuned"] == [(lrs, gains)] * 2
    assert not spec.notes


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"study.checks": "longr"}, "longer"),
        ({"study.checks.main.train.steps": 3}, "cannot be named main"),
        ({"study.checks": "longer", "study.ladder": [32, 48]}, "Choose one"),
    ],
)
def test_bad_checks_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        load_study_spec(QUICK | settings)


def test_checks_and_pairs_are_reported_and_repeated(study, cli):
    Path("other.txt").write_text("so shaken as we are, so wan with care\n" * 900)
    arms = "study.variants=[gelu,relu,silu]", "study.pairs=all", "train.steps=2", "study.report=false", "study.dir=s"
    found = study(*arms, "study.checks.verse.data.path=other.txt")
    assert [(row["variant"], row["against"], row["cell"]) for row in rows("s/pairs.csv")] == [
        (*pair, cell) for pair in (("relu", "gelu"), ("silu", "gelu"), ("silu", "relu")) for cell in ("main", "verse")
    ]
    main, verse = found.checks[-2:]
    assert verse["change"] == verse["diff"] - main["diff"] and verse["change_low"] < verse["change"]
    assert "The cell verse differs by data=other.txt" in methods(found)
    status, out, _ = cli("study", "study=s/study.yaml", "study.dir=s", "study.report=false")
    assert status == 0 and "No run needs training" in out


def test_a_check_starts_its_search_at_the_main_cells_lr(fake_study):
    found = fake_study(
        "study.variants=gelu",
        "study.checks=longer",
        "study.lrs=[0.01,0.02,0.04]",
        "study.extend=1",
        "train.steps=2",
        "study.seeds=1",
        "study.report=false",
    )
    main, longer = found.arms
    assert main.example.lr != 0.02 and main.example.lr in [trial.lr for trial in longer.stage("tune")]


def test_divergence_is_a_score_and_gets_a_verdict(study):
    arms = "study.variants={calm: {ffn: gelu}, wild: {ffn: gelu, optim.lr: 1e30}}"
    found = study(
        arms,
        "optim=adamw",
        "study.metric=diverged",
        "study.scores=spikes",
        "study.seeds=8",
        "train.steps=3",
        "study.report=false",
    )
    assert [(row["verdict"], row["diff"]) for row in found.results] == [("baseline", None), ("worse", 1)]
    assert {(row["variant"], row["score"]): row["mean"] for row in found.scores}["calm", "spikes"] == 0


def test_the_sentences_give_each_checks_verdict_and_gap(fake_study):
    checks = "study.checks={longer: null, deeper: null, half_lr: null, wider: {optim.clip: 2}}"
    found = fake_study("study.variants=[gelu,relu]", checks, "study.report=false")
    gaps = {"main": ("worse", 0.025), "longer": ("worse", 0.021), "deeper": ("worse", 0.03)}
    gaps |= {"half_lr": ("inconclusive", 0.02), "wider": ("better", -0.4)}
    for cell, (verdict, diff) in gaps.items():
        gap = Difference(verdict, 8, diff, diff - 0.01, diff + 0.01, error=0.005, df=7, mean=3.0)
        found.gaps[f"relu {cell}", f"gelu {cell}"] = gap
    assert prose.headline(found).startswith("relu is worse than gelu. That is at 41.2k parameters")
    assert prose.findings(found)[:1] == [
        "relu is still worse than gelu with 4 times the steps (+0.0210) and twice the layers (+0.0300). "
        "It is inconclusive against gelu with half the LR (+0.0200). "
        "It is better than gelu with the check wider (-0.4000). "
        "The main gap is +0.0250, and it changes with the check wider."
    ]
