"""docs/results.md against the runs that are stored beside it."""

import gzip
import re
import runpy
import shutil
from pathlib import Path

import pytest

from helpers import ROOT, STORED, rows
from mini_transformer import load_study
from mini_transformer.report.methods import methods
from mini_transformer.report.prose import headline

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
def test_no_published_run_saw_a_token_twice_or_names_a_path(script, name):
    archive, page = DOCS / "results" / name / "runs.json.gz", (DOCS / "results.md").read_text("utf-8")
    assert not re.search(r'[ "]/\w+/', gzip.decompress(archive.read_bytes()).decode())
    for trial in script["unpack"](archive, Path("study")).trials:
        assert trial.ended and trial.result.tokens < trial.result.data["train_tokens"]
        assert f"`{trial.result.data['fingerprint']}`" in page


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


def test_a_stored_study_keeps_its_results(script):
    folder = Path(shutil.copytree(next(STORED.glob("format-1/**/study.json")).parent, "study"))
    with pytest.raises(SystemExit, match="no study named study"):
        script["store"](folder, Path("docs"))
    record = folder / "study.json"
    record.write_text(record.read_text().replace('"name": "study"', '"name": "optimisers"'))
    script["store"](folder, Path("docs"))
    again = script["unpack"](Path("docs/results/optimisers/runs.json.gz"), Path("again"))
    assert again.results == load_study(folder).results
