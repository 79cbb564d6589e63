"""docs/results.md against the runs that are stored beside it."""

import gzip
import json
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from helpers import ROOT, STORED, rows
from mini_transformer import GPT, load_config, load_study
from mini_transformer.report.methods import methods
from mini_transformer.report.prose import findings, headline
from mini_transformer.study.spec import load_study_spec

DOCS = ROOT / "docs"
PUBLISHED = sorted(path.name for path in (DOCS / "results").iterdir())


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return runpy.run_path(str(ROOT / "scripts" / "results.py"))


def test_the_page_and_its_files_are_what_the_stored_runs_give(script):
    docs = Path(shutil.copytree(DOCS, "docs", ignore=shutil.ignore_patterns("*.png", "*.csv")))
    page = (DOCS / "results.md").read_text("utf-8")
    (docs / "results.md").write_text(re.sub(r"(?s)(<!-- \w+ -->\n)\n\|.*?(<!-- end)", r"\1\2", page), "utf-8")
    script["main"]([], docs)
    assert (docs / "results.md").read_text("utf-8") == page
    for name in PUBLISHED:
        assert rows(docs / "results" / name / "runs.csv") == rows(DOCS / "results" / name / "runs.csv")
    for figure in DOCS.glob("results/*/figure.png"):
        assert (docs / figure.relative_to(DOCS)).read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", PUBLISHED)
def test_no_published_run_saw_a_token_twice_or_names_a_path(name):
    stored = gzip.decompress((DOCS / "results" / name / "runs.json.gz").read_bytes()).decode()
    files, page = json.loads(stored), (DOCS / "results.md").read_text("utf-8")
    assert not re.search(r'[ "]/\w+/', stored)
    for run in json.loads(files["study.json"])["runs"]:
        result = json.loads(files[f"{run['run_dir']}/result.json"])
        assert result["status"] in ("finished", "diverged") and result["tokens"] < result["data"]["train_tokens"]
        assert f"`{result['data']['fingerprint']}`" in page


def test_a_miss_is_the_distance_between_two_gaps_to_the_same_ffn(script):
    from public_tables import SOURCES, misses

    golf = SOURCES["golf"]
    assert misses(golf, SOURCES["GoLU"]) == pytest.approx({"relu": 0.018 - 0.012, "silu": 0.015 + 0.005})
    assert misses(golf, SOURCES["thin"]) == pytest.approx({"relu": 0.045, "relu2": 0.048, "reglu": 0.003})  # to SwiGLU
    assert misses(golf, SOURCES["Narang"])["swiglu"] == pytest.approx(2.179 - 2.127 - 0.044)
    assert misses(SOURCES["thin"], SOURCES["GoLU"]) == {}


def test_the_public_ffns_are_judged_with_the_recipe_of_quick(monkeypatch):
    monkeypatch.chdir(DOCS / "examples")
    same = {"ffn.module": "public_ffns.py", "study.variants": ["gelu", "golu"], "study.checks": None, "study.name": "s"}
    public, quick = (load_study_spec({"study": name} | same) for name in ("public_ffns.yaml", "quick"))
    assert (public.config, public.shared) == (quick.config, quick.shared)


def public_ffn(name):
    settings = [f"ffn.module={DOCS / 'examples/public_ffns.py'}", f"ffn={name}", "model=micro", "model.n_layers=1"]
    return GPT(load_config(settings)).blocks[0].ffn.double()


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("square", lambda z: z**2),
        ("signed_square", lambda z: np.sign(z) * z**2),
        ("leaky_relu2", lambda z: np.where(z > 0, z, z / 2) ** 2),
        ("mish", lambda z: z * np.tanh(np.log1p(np.exp(z)))),
        ("golu", lambda z: z * np.exp(-np.exp(-z))),
    ],
)
def test_a_public_activation_is_its_formula(name, formula):
    z, activation = torch.linspace(-100, 20, 1201, requires_grad=True), public_ffn(name).activation
    assert activation(z.double()).detach().numpy() == pytest.approx(formula(z.double().detach().numpy()), abs=1e-9)
    assert torch.autograd.grad(activation(z).sum(), z)[0].isfinite().all()


@pytest.mark.parametrize(("name", "thin"), [("thin_gate", "gate"), ("thin_down", "down")])
def test_a_thin_ffn_is_swiglu_with_one_matrix_of_a_quarter_of_the_rank(name, thin):
    ffn, x = public_ffn(name).requires_grad_(False), np.random.default_rng(0).normal(size=(5, 64))
    first, second = getattr(ffn, thin)
    weights = {key: getattr(ffn, key).weight.numpy() for key in ("gate", "up", "down") if key != thin}
    weights[thin] = (second.weight @ first.weight).numpy()
    g, z = x @ weights["gate"].T, x @ weights["up"].T
    assert np.linalg.matrix_rank(weights[thin]) == 16
    assert ffn(torch.tensor(x)).numpy() == pytest.approx((g / (1 + np.exp(-g)) * z) @ weights["down"].T)


def test_a_lead_is_named_only_where_an_interval_shows_one(script):
    study = script["unpack"](DOCS / "results" / "headline" / "runs.json.gz", Path("study"))
    ladder = study.ladder
    for rungs in ladder.rungs.values():
        for rung in rungs:
            rung.multiplier_low = 0.99
    ladder.trends["swiglu"] = "fades", ladder.trends["swiglu"][1]
    assert "its multiplier fades" in headline(study) and "lead" not in headline(study)
    ladder.rungs["swiglu"][0].multiplier_low = 1.01
    assert headline(study).count("its lead fades") == 1


def test_the_methods_state_a_further_look_once_for_all_its_arms(script):
    study = script["unpack"](DOCS / "results" / "larger" / "runs.json.gz", Path("study"))
    assert methods(study).count("further look") == 1
    assert "polynorm, grouped, linear, so this further look is at 0.50%." in methods(study)


def test_gain_1_is_said_to_cost_only_against_the_gain_that_was_chosen(script):
    """GELU was judged at gain 1.02, and bilinear at 0.159. Later tuning runs at other gains were lower by luck."""
    study = script["unpack"](DOCS / "results" / "one_hour" / "runs.json.gz", Path("study"))
    assert study.baseline.gain_search.saving > 0.008
    assert not [text for text in findings(study) if "Gain 1 cost" in text]


def test_a_stored_study_keeps_its_results(script):
    folder = Path(shutil.copytree(next(STORED.glob("format-1/**/study.json")).parent, "study"))
    with pytest.raises(SystemExit, match="no study named study"):
        script["store"](folder, Path("docs"))
    record = folder / "study.json"
    record.write_text(record.read_text().replace('"name": "study"', '"name": "optimisers"'))
    script["store"](folder, Path("docs"))
    again = script["unpack"](Path("docs/results/optimisers/runs.json.gz"), Path("again"))
    assert again.results == load_study(folder).results
