"""What must not decide a verdict: a lucky tuning run, a run that the machine ended, and the machine's load."""

import errno
import json
import shutil
from pathlib import Path

import pytest

import fake_job
from helpers import STORED, rows
from mini_transformer import load_study
from mini_transformer.report.methods import methods
from mini_transformer.run.train import _claim
from mini_transformer.storage.files import writing
from mini_transformer.storage.folder import RunFolder
from mini_transformer.study.training import Training

STUDY = "study.variants=[gelu,relu]", "study.seeds=4", "study.report=false", "study.dir=s"


def test_a_search_that_a_lucky_run_misled_is_redone_with_all_that_followed_from_it(fake_study, monkeypatch, capsys):
    def loss_of(config, key, usual=fake_job.loss_of):
        escapes = (config.ffn.name, config.optim.lr, config.seed) == ("relu", 0.16, 0)
        return 2.8 if escapes else usual(config, key)

    monkeypatch.setattr(fake_job, "loss_of", loss_of)
    settings = *STUDY, "study.lrs=[0.04,0.08,0.16]", "study.checks=half_lr"
    found = fake_study(*settings)
    assert "relu main show that its tuning run at lr 0.16 was lucky" in capsys.readouterr().out
    assert [row["lr"] for row in found.results] == pytest.approx([0.02, 0.02, 0.01, 0.01], rel=0.1)
    assert [row["verdict"] for row in found.results[1::2]] == ["inconclusive"] * 2
    discarded = [run for run in found.runs if run["stage"] == "discarded" and run["seed"]]
    assert [run["variant"] for run in discarded].count("relu main") == 4 and len(discarded) == 8
    assert "relu main at 0.16" in methods(found)
    assert fake_study(*settings).runs == found.runs and "No run needs training" in capsys.readouterr().out
    assert not Path("s/earlier").exists()


@pytest.fixture
def failing(fake_study, monkeypatch):
    """Makes ReLU's tuning run at an LR of 0.08 call a function once it has begun. Counts those calls."""

    def make_fail(fail):
        calls = []

        def run(task, folder, threads, gpu):
            if (task.config.ffn.name, task.config.optim.lr) == ("relu", 0.08):
                folder.path.mkdir(parents=True, exist_ok=True)
                _claim(folder, task)
                calls.append(folder)
                fail()
            fake_job.run(task, folder, threads, gpu)

        monkeypatch.setattr(Training, "run", run)
        return calls

    return make_fail


def full_disk():
    with writing(Path("metrics.jsonl")):
        raise OSError(errno.ENOSPC, "No space left on device")


def no_memory():
    raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")


@pytest.mark.parametrize(
    ("fail", "status", "verdict", "tries"),
    [(full_disk, 2, "no verdict", 2), (no_memory, 2, "no verdict", 2), (lambda: 1 / 0, 0, "inconclusive", 1)],
)
def test_only_a_runs_own_error_is_a_cliff_and_that_is_remembered(cli, tiny, failing, fail, status, verdict, tries):
    calls = failing(fail)
    for _ in range(2):
        assert cli("study", *tiny, *STUDY, "study.lrs=[0.02,0.04,0.08]", "study.workers=1")[0] == status
        assert rows("s/results.csv")[1]["verdict"] == verdict
    assert len(calls) == tries


@pytest.mark.parametrize(
    ("failure", "raised"),
    [
        ("ZeroDivisionError: division by zero", True),
        ("its command ended with status 1.", True),
        ("its command ended with status -9.", False),
        ("its process ended with status -9. If memory ran out, lower study.workers.", False),
        ("Cannot write metrics.jsonl: No space left on device.", False),
    ],
)
def test_an_earlier_releases_failure_is_read_from_its_text(failure, raised):
    folder = Path(shutil.copytree(STORED / "format-4" / "stopped", "run"))
    (folder / "failure.log").write_text(failure)
    assert RunFolder(folder).raised == raised


def test_an_earlier_study_keeps_its_caution_on_a_late_metric_and_loses_that_on_a_late_margin():
    path = Path(shutil.copytree(STORED / "format-4" / "command_study", "s"), "study.json")
    late = ["the margin was set to 0.5", "higher results were declared better"]
    path.write_text(json.dumps(json.loads(path.read_text()) | {"changed_late": late}))
    cautions = " ".join(load_study("s").cautions)
    assert late[1] in cautions and late[0] not in cautions


def test_a_speed_does_not_depend_on_the_load_that_an_arm_met(fake_study):
    """ReLU's steps take 0.8 s and GELU's 1 s. Other work slows four in five of ReLU's, and every step of its seed 2."""
    for trial in fake_study(*STUDY, "train.steps=20").arms[1].trials:
        is_slowed = [trial.seed == 2 or step % 5 for step in range(20)]
        log = [row | {"step_seconds": 3 if slowed else 0.8} for row, slowed in zip(trial.metrics, is_slowed)]
        trial.folder.rewrite("metrics.jsonl", log)
    assert [row["tokens_per_second"] for row in load_study("s").results] == [64, 80]
