"""Any edit to the trainer retrains, unless reuse=any_code accepts what is stored."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import ROOT, record, run, stop_at
from mini_transformer import InputError, load_run, source
from mini_transformer.model.ffn import ReLU
from mini_transformer.report.methods import methods


@pytest.fixture
def edit(monkeypatch):
    """Edits the files that the hash reads, as if Python had then been restarted."""
    files = dict(source._AS_IMPORTED)
    monkeypatch.setattr(source, "_AS_IMPORTED", files)
    monkeypatch.setattr(source, "_trainer_files", lambda: files)

    def replace(name="model/ffn.py", old="clamp(-7, 7)", new="clamp(-5, 5)"):
        assert old.encode() in files[name]
        files[name] = files[name].replace(old.encode(), new.encode())

    return replace


@pytest.mark.parametrize(
    ("name", "old", "new", "retrains"),
    [
        ("model/ffn.py", "import torch\n", "import torch  # a comment\n\n", False),
        ("model/ffn.py", '"""The SwiGLU of gpt-oss, whose gate and value are clamped."""', "", False),
        ("model/ffn.py", "clamp(-7, 7)", "clamp(-5, 5)", True),  # no short run reaches either bound
        ("training/optim.py", "3.4445", "3.3", True),
        ("data/batches.py", "32_768", "32_769", True),
    ],
)
def test_an_edit_retrains_and_a_comment_does_not(make, edit, capsys, name, old, new, retrains):
    config = make("ffn=swiglu_clamped", "train.steps=1")
    before = run(config).path
    edit(name, old, new)
    assert (run(config).path != before) == retrains
    assert ("add reuse=any_code" in capsys.readouterr().out) == retrains


def test_the_hash_is_of_the_files_on_disk_and_a_new_file_counts():
    shutil.copytree(ROOT / "mini_transformer", "mini_transformer")

    def trainer_hash():
        code = "from mini_transformer.source import trainer_hash; print(trainer_hash())"
        return subprocess.check_output([sys.executable, "-c", code], text=True).strip()

    Path("mini_transformer/report/prose.py").write_text("edited = True")
    assert trainer_hash() == source.trainer_hash()
    Path("mini_transformer/model/new.py").write_text("")
    assert trainer_hash() != source.trainer_hash()


def test_an_edit_after_the_import_is_refused(make, monkeypatch):
    monkeypatch.setattr(source, "_trainer_files", lambda: source._AS_IMPORTED | {"model/ffn.py": b"edited = True"})
    with pytest.raises(InputError, match="Restart Python"):
        run(make())


def test_a_stopped_run_waits_for_a_choice_and_records_it(make, edit):
    whole = run(make("train.steps=6"))
    stop_at(make("train.steps=6", "run_dir=stopped"), 3)
    edit()
    with pytest.raises(InputError, match="reuse=any_code.*overwrite=true"):
        run(make("train.steps=6", "run_dir=stopped"))
    resumed = run(make("train.steps=6", "run_dir=stopped", "reuse=any_code"))
    assert record(resumed.path) == record(whole.path) and resumed.config.reuse == "same_code"
    assert (resumed.result.reuse, whole.result.reuse) == ("any_code", "same_code")
    with pytest.raises(InputError, match="other code"):  # it does not pass for a run of today's code alone
        run(make("train.steps=6", "run_dir=stopped"))


def test_a_plan_says_that_only_the_code_differs(fake_study, edit, capsys):
    settings = "study.variants=[gelu,swiglu]", "study.report=false"
    first = fake_study(*settings)
    edit()
    capsys.readouterr()
    fake_study(*settings, "study.dry_run=true")
    out = capsys.readouterr().out
    assert "4 runs need training" in out and "other code made: 4" in out and "add reuse=any_code" in out
    accepted = fake_study(*settings, "reuse=any_code")
    assert accepted.runs == first.runs and "reuse=any_code" in methods(accepted) and "any_code" not in methods(first)
    retrained = fake_study(*settings)
    assert not {row["run_dir"] for row in retrained.runs} & {row["run_dir"] for row in first.runs}


def test_a_model_that_no_longer_gives_its_logits_is_not_loaded(make, monkeypatch):
    path = run(make("ffn=relu", "train.steps=2")).path
    monkeypatch.setattr(ReLU, "activation", lambda self, x: x.clamp(min=0))
    assert load_run(path).model
    monkeypatch.setattr(ReLU, "activation", lambda self, x: x.abs())
    with pytest.raises(InputError, match="no longer gives its stored logits"):
        _ = load_run(path).model


def test_events_that_were_not_recorded_are_not_counted_as_none(cli, tiny):
    settings = *tiny, "optim.lr=0", "train.steps=150", "train.eval_every=0", "run_dir=run"
    for out in cli("train", *settings, "train.diagnostics=false")[1], cli("train", *settings)[1]:
        assert "spike 0" not in out and "were not recorded" in out
    assert "spike" not in load_run("run").result.events and "Plateau from" in cli("diagnose", "run")[1]
    assert cli("evaluate", "run", "--score=spikes")[0] == 2
