"""A sweep ends in one ranked table, and `report` gives the same."""

import re
import shlex
from pathlib import Path

import pytest

from helpers import rows, run
from mini_transformer import load_study
from mini_transformer.report import detail_figures, prose
from mini_transformer.storage.folder import RunFolder


@pytest.fixture
def sweep(cli, tiny):
    return lambda *swept: cli("train", "-m", *tiny, "train.steps=3", "hydra.sweep.dir=sweep", *swept)


def ranked(out):
    """The names in the ranked table."""
    table = out.partition("Plateaus\n")[2].partition("\n\n")[0]
    return [line.split("  ")[0] for line in table.splitlines()]


def test_one_seed_is_ranked_by_validation_loss_and_gets_the_study_that_would_judge_it(sweep, cli):
    status, out, _ = sweep("ffn=relu,swiglu", "ffn.ratio=2,8/3")
    runs = sorted(map(RunFolder, Path("runs").iterdir()), key=lambda folder: folder.result.val_loss)
    names = [f"{folder.config.ffn.name} ratio={folder.config.ffn.ratio}" for folder in runs]
    assert status == 0 and ranked(out) == names and len(names) == 4
    best = runs[0].result
    figures_of_best = f"{best.params['total']:,} +{best.ffn_share:.1%} +{best.val_loss:.4f} +0 +0"
    assert re.search(f"{names[0]} +{figures_of_best}", out)
    assert out.lower().count("no verdict") == 1 and "Warning" not in out and "Component" not in out

    assert [row["variant"] for row in sorted(rows("sweep/results.csv"), key=lambda row: row["val_loss_mean"])] == names
    assert f"{names[0]} has the lowest validation loss" in Path("sweep/report.html").read_text()
    study = load_study("sweep")
    (axes,) = detail_figures.loss_swept(study).axes
    assert {line.get_label(): list(line.get_xdata()) for line in axes.lines} == dict.fromkeys(
        ("relu", "swiglu"), [2, 8 / 3]
    )
    assert sorted(y for line in axes.lines for y in line.get_ydata()) == [folder.result.val_loss for folder in runs]

    for folders in ["sweep"], ["runs"], ["sweep", "sweep"]:
        status, again, _ = cli("report", *folders)
        assert status == 0 and [name.split()[0] for name in ranked(again)] == [name.split()[0] for name in names]
        words = shlex.split(re.search("fresh seeds: (.*)", again)[1])
        status, plan, _ = cli(*words[words.index("study") :], "study.launcher=slurm", "--dry-run")
        assert status == 0 and len(re.findall(r"(?m)^(relu|swiglu) ratio=", plan)) == 4


def test_losses_on_other_tokens_are_ranked_apart(sweep, cli, make):
    assert sweep("train.eval_tokens=128,256")[0] == 0 and detail_figures.loss_swept(load_study("sweep")) is None
    status, out, _ = sweep("tokenizer=bytes,char", "ffn=relu,gelu")
    assert status == 0 and [name.split()[1] for name in ranked(out)] == ["tokenizer=bytes"] * 2 + ["tokenizer=char"] * 2
    assert "'study.across.tokenizer=[bytes,char]'" in out

    for ffn in "relu", "gelu":
        run(make(f"ffn={ffn}", "train.steps=1", f"run_dir=loose/{ffn}"))
    run(make("ffn=glu", "tokenizer=char", "train.steps=1", "run_dir=loose/a stray run"))
    status, out, _ = cli("report", "loose")
    assert status == 0 and sorted(name.split()[0] for name in ranked(out)) == ["gelu", "relu"]
    assert re.search("glu .* is left out, since it was evaluated on other tokens", out)


def test_a_diverged_job_comes_last_and_a_refused_one_is_named(sweep):
    status, out, _ = sweep("optim.lr=1e30,0.01,-1")
    assert status == 2 and ranked(out) == ["gelu lr=0.01", "gelu lr=1e+30"] and "study." not in out
    assert "The job optim.lr=-1 failed" in out and re.search(r"lr=1e\+30 .* diverged", out)


def test_several_seeds_get_verdicts_and_a_lost_seed_counts(sweep):
    Path("taken/relu-2").mkdir(parents=True)
    Path("taken/relu-2/result.json").touch()
    status, out, _ = sweep("ffn=gelu,relu", "seed=0,1,2", "run_dir=taken/${ffn.name}-${seed}")
    study = load_study("sweep")
    assert status == 2 and [(row["n"], row["failed"]) for row in study.results] == [(3, 0), (2, 1)]
    assert "Test loss against gelu" in out and "1 of 3 failed" in out and "Ranked by test loss" in out
    assert prose.headline(study).endswith("That is at 41.2k parameters and 192 tokens.")


def test_a_sweep_leaves_a_studys_folder_alone(sweep, fake_study):
    fake_study("study.variants=gelu", "study.dir=sweep", "study.report=false")
    before = Path("sweep/study.json").read_bytes()
    status, _, error = sweep("seed=0,1")
    assert status == 2 and "holds a study" in error and Path("sweep/study.json").read_bytes() == before
