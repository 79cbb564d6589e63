"""What earlier releases stored. Never regenerate tests/stored: it stands for what users have."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

from helpers import STORED, rows, run, tokens
from mini_transformer import load_config, load_run
from mini_transformer.source import trainer_hash
from mini_transformer.storage.folder import RunFolder
from mini_transformer.study.spec import load_study_spec

SHAPE = "model.d_model=8 model.n_layers=1 model.n_heads=2 model.context=8 tokenizer=char data.path=text.txt"
COMMON = [*SHAPE.split(), "train.batch_size=4", "device=cpu", "precision=fp32"]
STUDY = ["study.variants=[relu,swiglu]", "study.lrs=0.01", "study.seeds=2", "train.steps=4", "study.workers=1", *COMMON]


@pytest.fixture
def project():
    """A working folder as c4efb60 left it: a study, and four runs stopped at step 6 of 12."""
    shutil.copytree(STORED / "format-1" / "project", ".", dirs_exist_ok=True)
    shutil.copy(STORED / "format-1" / "text.txt", ".")


FORMATS = ["format-1", "format-2", "format-2-notebook", "format-3", "format-4", "format-5"]


def unpack(name):
    if name.endswith("notebook") and sys.version_info[:2] != (3, 11):
        pytest.skip("the class was stored as the bytecode of Python 3.11")
    shutil.copytree(STORED / name, ".", dirs_exist_ok=True)
    if not Path("text.txt").exists():
        shutil.copy(STORED / "format-2" / "text.txt", ".")


@pytest.mark.parametrize("name", FORMATS)
def test_runs_open_whole(cli, name):
    unpack(name)
    for folder in "finished", "stopped":
        stored = load_run(folder, trust_code=True)
        assert stored.config.model.d_model == 8 and stored.metrics[0]["step"] == 1 and stored.checkpoints
        assert isinstance(stored.events, list) and len(stored.generate("the", tokens=5)) == 8
    assert cli("export", "finished", "out", "--with-code", "--trust-code")[0] == cli("report", "finished")[0] == 0


@pytest.mark.parametrize("name", FORMATS)
def test_studies_give_the_gaps_that_they_gave(cli, name):
    unpack(name)
    for folder in [path.parent for path in Path().rglob("study.json")]:
        table = folder / "results.csv"
        before = rows(table) if table.exists() else None
        assert cli("report", folder)[0] == 0 and len(rows(table)) > 1
        for old, new in zip(before or [], rows(table)):
            assert old["variant"] == new["variant"] and float(old["diff"] or 0) == pytest.approx(
                float(new["diff"] or 0)
            )


@pytest.mark.parametrize("name", FORMATS[1:])
def test_a_stopped_run_resumes_once_its_code_is_accepted(cli, name):
    unpack(name)
    command = "train", "experiment=stopped/config.yaml", "run_dir=stopped", "data.path=text.txt", "--trust-code"
    if RunFolder("stopped").result.versions["code"] != trainer_hash():  # which the latest format's may still be
        status, _, error = cli(*command)
        assert status == 2 and "reuse=any_code" in error
    status, out, _ = cli(*command, "reuse=any_code")
    assert status == 0 and "Resuming from step 6" in out and load_run("stopped").model
    assert RunFolder("stopped").result.test_loss == pytest.approx(RunFolder("finished").result.test_loss, abs=1e-4)


@pytest.mark.parametrize("name", FORMATS[3:])
@pytest.mark.parametrize("folder", ["study", "command_study"])
def test_a_finished_study_trains_nothing_once_its_code_is_accepted(cli, name, folder):
    unpack(name)
    before, text = rows(f"{folder}/runs.csv"), ["data.path=text.txt"] if folder == "study" else []
    command = "study", f"study={folder}/study.yaml", f"study.dir={folder}", "study.report=false", "--trust-code", *text
    status, out, _ = cli(*command, "reuse=any_code")
    assert status == 0 and "No run needs training" in out and rows(f"{folder}/runs.csv") == before
    assert "different study" not in out


def test_weights_without_a_copy_of_their_code_say_so(project, cli):
    status, out, error = cli("sample", *Path("runs").glob("mishglu-*"), "--prompt=a", "--tokens=1")
    assert status == 0 and "as it is now" in error and len(out) == 3


def test_one_expert_a_token_keeps_its_old_maths(project):
    (stopped,) = Path("runs").glob("moe-*")
    assert load_run(stopped).model.blocks[0].ffn.normalise


@pytest.mark.parametrize("third", ["b", "b=True", "*b"])
def test_parts_that_were_not_called_by_name_load_as_they_were_built(make, third):
    """The run is made with today's names, and its stored code and format are then put back to what they were."""
    source = """from torch import nn
from mini_transformer import register_ffn, register_norm
register_norm("layer")({norm})
@register_ffn("own")
def own(d, h, {third}):
    b = {name}[0] if isinstance({name}, tuple) else {name}
    return nn.Sequential(nn.Linear(d, h, b), nn.Tanh(), nn.Linear(h, d, b))
"""
    Path("own.py").write_text(source.format(norm="lambda width: nn.LayerNorm(width)", third="bias", name="bias"))
    path = run(make("ffn=own", "arch.norm=layer", "ffn.module=own.py", "train.steps=1")).path
    expected = load_run(path).model(x := tokens(1, 8))
    (path / "ffn_code/own.py").write_text(source.format(norm="nn.LayerNorm", third=third, name="b"))
    (path / "run.json").write_text(
        json.dumps(json.loads((path / "run.json").read_text()) | {"format": 4, "variant": ""})
    )
    assert torch.equal(load_run(path, trust_code=True).model(x), expected)


def test_a_run_on_text_that_is_now_read_differently_is_refused_with_a_remedy(project, cli):
    (stopped,) = Path("runs").glob("gelu-*")
    settings = *COMMON, "train.steps=12", "data.path=own_splits"
    status, _, error = cli("train", *settings, f"run_dir={stopped}", "reuse=any_code")
    assert status == 2 and f"init_from={stopped}" in error
    assert cli("train", *settings, f"init_from={stopped}")[0] == 0
    status, _, error = cli("evaluate", stopped)
    assert status == 2 and "data.test_path" in error
    assert cli("evaluate", stopped, "data.test_path=own_splits/test.txt")[0] == 0


def test_a_study_on_other_tokens_is_refused(project, cli, text_file):
    folder = Path("studies/study-d28447c8")
    status, _, error = cli("study", *STUDY, f"study.dir={folder}", f"data.path={text_file}", "reuse=any_code")
    assert status == 2 and "init_from" in error


def test_a_new_study_does_not_inherit_the_leaking_split_of_an_old_one(cli):
    shutil.copytree(STORED / "format-3-leak", ".", dirs_exist_ok=True)
    text = "data.path=copies.jsonl", "data.val_fraction=0.2", "data.test_fraction=0.2"
    assert cli("study", *STUDY, *text, "study.variants=[gelu]", "study.seeds=1", "study.report=false")[0] == 0
    (new,) = map(RunFolder, Path().glob("studies/*/runs/gelu-*"))
    assert new.result.data["leaked_documents"] == 0  # the old split has 48


def test_files_with_keys_that_are_gone_still_open():
    shutil.copy(STORED / "format-4" / "finished" / "config.yaml", "copy.yaml")
    assert "split_copies" in Path("copy.yaml").read_text() and load_config(["experiment=copy.yaml"]).model.d_model == 8
    Path("s.yaml").write_text("variants: [gelu]\ntuning: grid\noverrides: {train.eval_by_context: true}")
    assert load_study_spec({"study": "s.yaml"}).arms


def test_an_old_result_counts_no_event_that_it_did_not_record():
    unpack("format-4")
    config = Path("finished/config.yaml")
    assert load_run("finished").result.events["spike"] == 0
    config.write_text(config.read_text().replace("diagnostics: true", "diagnostics: false"))
    assert "spike" not in load_run("finished").result.events
