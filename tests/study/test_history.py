"""Studies that lose seeds, tune options, or go on from earlier ones."""

import shutil
from pathlib import Path

import pytest

import fake_job
from helpers import WRITTEN, rows
from mini_transformer import InputError, load_study
from mini_transformer.errors import Interrupted
from mini_transformer.report import prose
from mini_transformer.report.methods import methods as write_methods
from mini_transformer.study.conduct import Conductor
from mini_transformer.study.training import Training

# Far better than an FFN that barely learns, on the seeds on which it does not raise.
FLAKY = """import torch
from mini_transformer import PlainFFN, register_ffn
from mini_transformer.config.schema import derive_seed
@register_ffn("flaky")
class Flaky(PlainFFN):
    def activation(self, x):
        assert not self.training or torch.initial_seed() != derive_seed(2, "dropout", 3, 0), "not finite"
        return x.relu()
"""


def test_a_seed_that_raises_counts_against_its_arm_and_leaves_a_record(study, cli):
    Path("own.py").write_text(FLAKY)
    Path("s.yaml").write_text("variants: {frozen: {optim.lr: 1e-9}, flaky: {ffn.module: own.py}}")
    with pytest.raises(InputError, match="Runs that failed: 1"):
        study("study=s.yaml", "study.seeds=4", "study.dir=s")
    status, out, _ = cli("report", "s/runs", "--out=loose", "--baseline=gelu")
    assert status == 0 and "1 of 4 runs failed" in out and "AssertionError: not finite" in out
    for folder in "s", "loose":
        (row,) = [row for row in rows(f"{folder}/results.csv") if row["variant"] == "flaky"]
        assert (row["verdict"], row["n"], row["failed"], row["high"]) == ("inconclusive", "3", "1", "inf")
        assert float(row["ci_high"]) < 0 and "1 of 4 failed" in Path(folder, "table.md").read_text()


def test_a_folder_in_which_a_run_only_failed_is_free_again(cli, tiny):
    Path("own.py").write_text(FLAKY)
    assert cli("train", *tiny, "ffn=flaky", "ffn.module=own.py", "seed=2", "run_dir=run")[0] == 2
    assert "not finite" in Path("run/failure.log").read_text()
    assert cli("train", *tiny, "train.steps=2", "run_dir=run")[0] == 0 and not Path("run/failure.log").exists()


def test_tuning_an_option_confirms_one_arm_and_counts_its_trials(study):
    found = study("study.variants=[gelu,factored]", WRITTEN, "study.tune.ffn.options.rank=[2,8]", "study.extend=0")
    tuning = [row for row in found.runs if row["stage"] == "tune"]
    best = min(tuning, key=lambda row: row["val_loss"])["tuned"]
    assert [(row["variant"], row["tuned"]) for row in found.results] == [("gelu", ""), ("factored", best)]
    assert [f"rank={trial.folder.config.ffn.options['rank']}" for trial in found.arms[1].finished] == [best] * 2
    assert "different numbers of tuning trials (gelu 0, factored 2)" in " ".join(found.cautions)
    assert "A verdict holds only at that LR" in " ".join(found.cautions) and best in write_methods(found)
    assert "about the values tried, ffn.options.rank=2, 8, and the best was" in " ".join(found.cautions)


SCALED = """from mini_transformer import PlainFFN, register_ffn, register_score
@register_ffn("scaled")
class Scaled(PlainFFN):
    def __init__(self, d_model, hidden, bias, k=1):
        super().__init__(d_model, hidden, bias)
        assert k < 100
        self.k = k
    def activation(self, x):
        return x.relu()
@register_score("miss", higher_is_better=False)
def miss(run):
    return abs(getattr(run.model.blocks[0].ffn, "k", 0) - {best}) + run.result.test_loss
"""


@pytest.mark.parametrize(("best", "tried", "chosen"), [(16, [1, 4, 16, 64], 16), (500, [1, 4, 16, 64], 64)])
def test_an_option_whose_best_value_is_at_an_edge_is_taken_further(study, best, tried, chosen):
    Path("own.py").write_text(SCALED.format(best=best))
    settings = (
        "study.variants=[gelu,scaled]",
        "ffn.module=own.py",
        "study.tune.ffn.options.k=[1,4]",
        "study.metric=miss",
    )
    found = study(*settings, "train.steps=2", "study.report=false")
    assert [trial.folder.config.ffn.options["k"] for trial in found.arms[1].stage("tune")] == tried
    assert found.results[1]["tuned"] == f"k={chosen}"
    assert any("about the values tried" in caution for caution in found.cautions) == (chosen == 64)
    again = study(*settings, "train.steps=2", "study.report=false")
    assert again.runs == found.runs and not (again.folder / "earlier").exists()


def test_what_was_seen_is_inherited_when_an_arm_is_dropped_or_renamed(fake_study):
    study = fake_study
    first = study("study.variants=[relu,gelu,silu]")
    Path("study.yaml").write_text("variants: {old: {ffn: relu}, new: {ffn: gelu}}")
    for arms in "study.variants=[relu,gelu]", "study=study.yaml":
        later = study(arms, "study.seeds=3", "study.margin=0.5")
        assert later.folder != first.folder
        assert list(later.record.further_looks.values()) == [1]
    assert not study("study.variants=[relu,gelu,silu]").record.further_looks


def test_a_late_margin_has_no_caution_and_an_equivalent_arm_says_if_it_also_differs(fake_study):
    arms = "study.variants=[gelu,swiglu,relu]", "study.seeds=4", "study.report=false"
    first, late = fake_study(*arms), fake_study(*arms, "study.margin=0.5")
    assert late.cautions == first.cautions and late.record.replicate_from is None
    assert [row["verdict"] for row in late.results] == ["baseline", "equivalent", "equivalent"]
    assert prose.findings(late) == [
        "swiglu: It is shown to be lower, though by less than the margin.",
        "For swiglu and relu, the whole interval is within the margin of 0.5.",
    ]


def test_looks_and_challengers_are_read_from_the_ledger_alone(fake_study):
    shutil.rmtree(fake_study("study.variants=[gelu,relu]", "study.report=false").folder)
    again = fake_study("study.variants=[gelu,relu,swiglu]", "study.seeds=3", "study.report=false")
    assert again.record.further_looks == {"relu": 1}
    assert fake_study("study.variants=[gelu,geglu]", "study.report=false").record.replicate_from == 4
    Path("studies/.ledger.jsonl").unlink()
    assert fake_study("study.variants=[gelu,glu]", "study.report=false").record.replicate_from is None


def test_a_study_that_was_moved_keeps_its_looks_and_its_replication(fake_study):
    settings = "study.variants=[gelu,swiglu]", "study.report=false", "study.seeds=3"
    fake_study("study.variants=[gelu,relu]", "study.report=false")
    first = fake_study(*settings)
    shutil.move(first.folder, "elsewhere/moved")
    moved = fake_study(*settings, "study.dir=elsewhere/moved")
    assert first.arms[1].difference.first and moved.runs == first.runs
    assert fake_study(*settings, "study.dir=elsewhere/moved", "study.seeds=5").record.further_looks == {"swiglu": 1}


def test_a_study_that_was_stopped_and_reported_is_not_finished(fake_study, cli, monkeypatch):
    settings = "study.variants=[relu,gelu]", "study.lrs=[0.01,0.02,0.04]", "study.seeds=5", "study.dir=s"

    def stop_before_confirming(self, runs, ask_for=Conductor.ask_for):
        if runs[0].stage == "confirm":
            raise Interrupted(2)
        return ask_for(self, runs)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Conductor, "ask_for", stop_before_confirming)
        fake_study(*settings)
    assert cli("report", "s")[0] == 0 and [row["n"] for row in rows("s/results.csv")] == ["0", "0"]
    assert [row["n"] for row in fake_study(*settings).results] == [5, 5]


def test_a_report_that_would_be_lost_is_moved(fake_study):
    settings = "study.variants=[relu,gelu]", "study.dir=s"
    fake_study(*settings)
    fake_study(*settings)
    report = Path("s/report.html").read_bytes()
    assert not Path("s/earlier").exists()
    fake_study(*settings, "study.report=false")
    assert Path("s/earlier/1/report.html").read_bytes() == report and not Path("s/report.html").exists()


def test_adding_an_arm_keeps_the_earlier_study_whole(fake_study):
    settings = "study.lrs=[0.01,0.02]", "study.extend=0", "study.dir=s"
    before = fake_study("study.variants=[relu,gelu]", *settings).runs
    report = Path("s/report.html").read_bytes()
    after = fake_study("study.variants=[relu,gelu,silu]", *settings).runs
    assert {row["run_dir"] for row in before} < {row["run_dir"] for row in after} and len(after) == 12
    assert Path("s/earlier/1/report.html").read_bytes() == report and len(load_study("s/earlier/1").ended) == 8
    assert [path.name for path in Path("s/earlier").iterdir()] == ["1"]


def test_cells_that_are_the_same_run_get_no_verdict_and_others_are_judged_together(study, monkeypatch):
    Path("s.yaml").write_text("variants: {gelu:, frozen: {optim.lr: 1e-9}}\nacross: {ffn.experts: [2, 3]}")
    same = study("study=s.yaml")
    assert [row["verdict"] for row in same.results] == ["baseline", "no verdict"] * 2
    assert "frozen experts=2 has the same result as frozen experts=3" in prose.headline(same)
    Path("s.yaml").write_text("variants: {gelu:, frozen: {optim.lr: 1e-9}}\nacross: {ffn.ratio: [2, 4]}")
    monkeypatch.setattr(Training, "run", fake_job.run)
    apart = study("study=s.yaml", "study.seeds=3")
    assert [row["holds_over_cells"] for row in apart.results] == [None, True] * 2
    assert "Every verdict also holds at 5% over all 2 cells" in (apart.folder / "report.html").read_text()
