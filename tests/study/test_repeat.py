"""A study's folder is enough to repeat it."""

import shutil
from pathlib import Path

from helpers import rows
from mini_transformer import PlainFFN, register_ffn, run_study
from mini_transformer.config.values import read_yaml
from mini_transformer.plugins.registry import REGISTRY
from mini_transformer.report import figures
from mini_transformer.study.store import read_stored

SLOW = """
import time
from helper import ACTIVATION
from mini_transformer import PlainFFN, register_ffn

@register_ffn("slow")
class Slow(PlainFFN):
    def activation(self, x):
        time.sleep(0.01 * self.training)
        return ACTIVATION(x)
"""


def test_moved_and_without_its_runs_or_sources_it_gives_the_same_table(tiny, cli, monkeypatch, tmp_path):
    Path("mine/arch").mkdir(parents=True)
    Path("mine/own.py").write_text(SLOW)
    Path("mine/helper.py").write_text("from torch import tanh as ACTIVATION")
    Path("mine/arch/odd.yaml").write_text("defaults: [gpt2]\nparallel: true")
    register_ffn("typed")(type("Typed", (PlainFFN,), {"activation": lambda _, x: x.sin(), "__module__": "__main__"}))
    Path("s.yaml").write_text("variants: {gelu:, typed:, slow: {ffn.module: mine/own.py}}\nequal_time: true")
    monkeypatch.setattr("mini_transformer.study.sizing.ROUNDS", 1)
    monkeypatch.setattr("mini_transformer.study.sizing.MOST_SECONDS", 0)
    here = "study.workers=1", "study.report=false"
    settings = ["study=s.yaml", *tiny, "arch=odd", "study.lrs=0.01", "study.seeds=2", "train.steps=8", *here]
    first = run_study(settings, "mine")
    steps = [arm.config.train.steps for arm in first.arms]
    assert steps[0] == 8 and steps[2] < 8 and first.arms[0].config.arch.parallel
    assert first.arms[1].stage("halve")[0].result.steps == steps[1] // 2 and first.results[1]["tuning_error"] > 0

    monkeypatch.delattr(
        "mini_transformer.study.plan_training.equal_time_steps"
    )  # from here on, nothing may be timed again
    assert run_study(settings, "mine").runs == first.runs
    shutil.move(first.folder, "elsewhere/sent")
    for folder in "mine", "elsewhere/sent/runs":
        shutil.rmtree(folder)
    del REGISTRY["typed"], REGISTRY["slow"]
    monkeypatch.chdir("elsewhere")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    assert "--trust-code" in cli("study", "study=sent/study.yaml")[2]
    status, out, error = cli("study", "study=sent/study.yaml", "study.dir=again", *here, "--trust-code")
    assert status == 0, error
    assert Path("again/table.md").read_text() == Path("sent/table.md").read_text() and len(rows("again/runs.csv")) == 8
    assert "study study=again/study.yaml train.steps=" in out


def test_a_study_file_of_the_users_own_is_left_alone(study):
    Path("s").mkdir()
    Path("s/study.yaml").write_text("variants: [gelu]  # mine")
    study("study=s/study.yaml", "study.dir=s", "study.seeds=1", "study.report=false")
    assert Path("s/study.yaml").read_text() == "variants: [gelu]  # mine"


def test_a_stored_hash_that_looks_like_a_number_stays_text():
    path = Path("study.yaml")
    path.write_text("stored:\n  format: 5\n  modules: {own.py: 5e6744713761}\n  text: [12e4567890123456]")
    stored = read_stored(path, read_yaml(path), trust_code=True)
    assert (stored.modules, stored.text) == ({"own.py": "5e6744713761"}, ["12e4567890123456"])


def test_a_repeat_draws_its_page_again_only_if_that_is_out_of_date(fake_study, monkeypatch):
    def page_after(*settings):
        fake_study("study.variants=[gelu,relu]", "study.dir=s", *settings)
        return Path("s/report.html").read_bytes()  # which holds the time at which its figures were drawn

    monkeypatch.setattr(figures, "FIGURES", [figures.forest])
    first = page_after()
    assert page_after() == first
    Path("s/figures/forest.png").unlink()
    assert page_after() != first and Path("s/figures/forest.png").exists()
    Path("s/report.html").write_text("edited")
    assert b"<title>" in (second := page_after()) and Path("s/earlier/1/report.html").read_text() == "edited"
    assert page_after("study.seeds=3") != second
