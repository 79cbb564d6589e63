import html
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from matplotlib.colors import to_hex

from helpers import ROOT, rows, run
from mini_transformer import load_study
from mini_transformer.cli import main
from mini_transformer.report import figures
from mini_transformer.report.canvas import arm_style
from mini_transformer.report.methods import methods as write_methods
from mini_transformer.report.runs import load_runs
from mini_transformer.stats.verdicts import Difference

NAMES = ["<b>a_b&=1", "=1+1", r"[x] $\y^{ 5% | #~"]


@pytest.fixture(scope="module")
def study(tmp_path_factory, tiny):
    """A baseline, its twin, and an arm that always diverges."""
    folder = tmp_path_factory.mktemp("study")
    arms = dict(zip(NAMES, [{"ffn": "relu"}, {"ffn": "relu"}, {"ffn": "relu2", "optim.lr": 1e30}]))
    (folder / "s.yaml").write_text(json.dumps({"variants": arms, "seeds": 2, "lrs": [0.01, 0.02], "extend": 0}))
    assert main(["study", f"study={folder / 's.yaml'}", f"study.dir={folder}", "study.workers=1", *tiny]) == 0
    return folder


def test_twins_get_no_verdict_and_divergence_is_a_result(study):
    results = load_study(study).results
    assert [(r["verdict"], r["n"], r["diverged"]) for r in results] == [
        *(("baseline", 2, 0), ("no verdict", 2, 0), ("no verdict", 0, 2))
    ]
    for name in "report.html", "table.md", "table.tex":
        assert "2 of 2 diverged" in (study / name).read_text()


def test_the_page_stands_alone_and_opens_with_the_answer(study):
    page = (study / "report.html").read_text()
    assert re.search(r"<h1>No verdict: =1\+1 has the same result as", page)
    assert all(source.startswith("data:") for source in re.findall(r'(?:src|href)="([^"]*)', page))
    assert "2 layers, width 32" in page and "20 steps of 64 tokens" in page
    pdfs = list((study / "figures").glob("*.pdf"))
    assert all(path.with_suffix(".png").read_bytes().startswith(b"\x89PNG") for path in pdfs)
    assert len(pdfs) == page.count("<img") == 9 and all(path.read_bytes().startswith(b"%PDF") for path in pdfs)


def test_the_methods_do_not_call_a_fixed_lr_tuned(study):
    methods = write_methods(load_study(study))
    assert "variance 1 / (2 x fan-in)" in methods and "Muon for the blocks' matrices and AdamW for" in methods
    assert f"fixed, not tuned, for {NAMES[2]} (1e+30). Each other arm's learning rate was chosen" in methods


def test_names_stay_text(study):
    page, markdown = (study / "report.html").read_text(), (study / "table.md").read_text()
    assert "<b>" not in page + markdown and all(name in html.unescape(page) for name in NAMES)
    assert {len(re.findall(r"(?<!\\)\|", line)) for line in markdown.splitlines() if line.startswith("|")} == {11}
    for name in "runs.csv", "results.csv":
        assert {row["variant"] for row in rows(study / name)} == {NAMES[0], "'=1+1", NAMES[2]}


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and pdftotext")
def test_the_latex_compiles(study):
    body = (study / "table.tex").read_text()
    Path("a.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}\tiny{body}\end{{document}}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "a.tex"], check=True, capture_output=True)
    assert re.search("<b>a.b&=1", subprocess.check_output(["pdftotext", "a.pdf", "-"], text=True))


def test_what_is_drawn_of_an_arm_has_its_colour_and_its_figures(study):
    loaded = load_study(study)
    drawn, colours = figures.draw_all(loaded), [arm_style(arm)["color"] for arm in loaded.arms]
    assert len(set(colours)) == 3
    for name in "loss_tokens", "loss_time":  # the third arm never finished
        assert [line.get_color() for line in drawn[name].axes[0].lines if len(line.get_xdata())] == colours[:2]
        assert [line.get_color() for line in drawn[name].legends[0].get_lines()] == colours
    assert [to_hex(bar.get_facecolor()).upper() for bar in drawn["parameter_share"].axes[0].patches[2::3]] == colours
    loaded.arms[1].difference = Difference("inconclusive", diff=0.1, low=-0.2, high=0.4, ci_low=0.05, ci_high=0.15)
    (bar,) = [line for line in figures.forest(loaded).axes[0].lines if line.get_linewidth() == 2]
    assert (bar.get_color(), *bar.get_xdata(), *bar.get_ydata()) == (colours[1], -0.2, 0.4, 1, 1)


@pytest.mark.parametrize("name", ["swiglu optim=muon ffn.ratio=2 arch.qk_norm=false train.batch_size=64", "x" * 90])
def test_long_names_leave_room_for_the_plots(study, name):
    loaded = load_study(study)
    for arm in loaded.arms:
        arm.name = f"{arm.index} {name}"
    drawn = figures.draw_all(loaded)
    for key in "forest", "parameter_share", "loss_tokens":
        figure = drawn[key]
        figure.draw_without_rendering()
        plot = figure.axes[0].get_window_extent()
        assert plot.width > 0.35 * figure.bbox.width and plot.height > 0.4 * figure.bbox.height
        labels = figure.legends[0].get_texts() if figure.legends else figure.axes[0].get_yticklabels()
        assert ["".join(text.get_text().split()) for text in labels] == [a.name.replace(" ", "") for a in loaded.arms]
        boxes = [text.get_window_extent() for text in labels]
        assert all(box.count_overlaps(boxes) == 1 and figure.bbox.count_contains(box.corners()) == 4 for box in boxes)


def test_a_multirun_is_grouped_into_arms(cli, tiny):
    assert cli("train", "-m", *tiny, "ffn=relu,swiglu", "seed=0,1", "train.diagnostics=false")[0] == 0
    status, out, _ = cli("report", "runs", "--out=out", "--baseline=swiglu")
    assert status == 0 and "not tuned" in out
    results = rows("out/results.csv")
    assert [(row["variant"], row["n"]) for row in results] == [("relu", "2"), ("swiglu", "2")]
    assert results[1]["verdict"] == "baseline"


@pytest.mark.parametrize(
    ("change", "said"), [("tokenizer=char", "tokenizers"), ("train.eval_tokens=512", "evaluation tokens")]
)
def test_losses_on_different_tokens_are_not_compared(cli, make, change, said):
    status, _, error = cli("report", run(make()).path, run(make("ffn=relu", change)).path)
    assert status == 2 and f"different {said}" in error


def test_unequal_conditions_are_flagged(make):
    run(make("run_dir=runs/a"))
    path = run(make("run_dir=runs/b", "ffn.ratio=8", "train.steps=30", "precision=bf16")).path / "result.json"
    result = json.loads(path.read_text())
    result["hardware"]["name"], result["versions"]["code"] = "another machine", "other code"
    path.write_text(json.dumps(result))
    assert "non-embedding" not in " ".join(load_runs([Path("runs")]).cautions)  # a ranking has the sizes in its table
    run(make("run_dir=runs/c", "seed=1"))
    cautions = " ".join(load_runs([Path("runs")]).cautions)
    for said in (
        "non-embedding",
        "total parameters",
        "+50.0% training tokens",
        "FLOPs",
        "precision",
        "hardware",
        "differ in code",
    ):
        assert said in cautions


def test_loose_runs_get_short_names(make):
    for change in "ffn=relu", "ffn.shared=true", "optim=adamw", "optim=muon":
        run(make(change, "train.steps=1"))
    run(make("train.steps=1", "seed=1"))
    found = load_runs([Path("runs")], "gelu optim=muon")
    assert {arm.name for arm in found.arms} == {
        "relu optim=muon",
        "gelu shared=True optim=muon",
        "gelu optim=adamw",
        "gelu optim=muon",
    }
    assert any(
        re.fullmatch(r"Against gelu optim=muon, gelu shared.* has \+\d+.\d% FLOPs\.", said) for said in found.cautions
    )


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_truncated_log_names_its_run(cli, make, kept):
    run(make("ffn=relu"))
    log = run(make("run_dir=runs/cut")).path / "metrics.jsonl"
    log.write_bytes(log.read_bytes()[: int(kept * log.stat().st_size)])
    status, _, error = cli("report", "runs")
    assert status == 2 and "runs/cut/metrics.jsonl" in error


def test_a_study_stored_in_format_1_opens_whole(cli):
    """Never regenerate these files: they stand for what users have stored."""
    stored = ROOT / "tests" / "stored" / "format-1" / "study"
    assert cli("report", stored, "--out=out")[0] == 0
    for old, new in zip(rows(stored / "runs.csv"), rows("out/runs.csv"), strict=True):
        assert old.items() <= new.items()
