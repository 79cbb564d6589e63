"""What earlier releases stored. Never regenerate tests/stored: it stands for what users have."""

import shutil
import sys
from pathlib import Path

import pytest

from helpers import STORED, rows, run
from mini_transformer import load_config, load_run, load_study
from mini_transformer.storage.folder import RunFolder

SHAPE = "model.d_model=8 model.n_layers=1 model.n_heads=2 model.context=8 tokenizer=char data.path=text.txt"
COMMON = [*SHAPE.split(), "train.batch_size=4", "device=cpu", "precision=fp32"]
STUDY = ["study.variants=[relu,swiglu]", "study.lrs=0.01", "study.seeds=2", "train.steps=4", "study.workers=1", *COMMON]


@pytest.fixture
def project():
    """A working folder as c4efb60 left it: a study, and four runs stopped at step 6 of 12."""
    shutil.copytree(STORED / "format-1" / "project", ".", dirs_exist_ok=True)
    shutil.copy(STORED / "format-1" / "text.txt", ".")


@pytest.mark.parametrize(("name", "loss"), [("stacked", 2.614162), ("mishglu", 2.624047)])
def test_a_users_variant_resumes_to_the_loss_that_it_would_have_had(project, name, loss, capsys):
    (stopped,) = Path("runs").glob(f"{name}-*")
    config = load_config([*COMMON, "train.steps=12", f"ffn={name}", "ffn.module=own_ffn"])
    folder = run(config)
    assert folder.path == stopped and folder.result.test_loss == pytest.approx(loss, abs=1e-4)
    assert load_run(stopped).model and "seems to have changed" not in capsys.readouterr().out
    assert run(config).path != stopped  # that format cannot vouch for the code of a run that has ended


def test_old_weights_do_not_meet_new_code_in_silence(project, cli):
    Path("own_ffn.py").write_text(Path("own_ffn.py").read_text().replace("F.mish", "F.relu"))
    status, out, _ = cli("sample", *Path("runs").glob("mishglu-*"), "--tokens=1")
    assert status == 0 and "seems to have changed" in out


def test_one_expert_a_token_keeps_its_old_maths_and_is_not_taken_for_the_new(project):
    (stopped,) = Path("runs").glob("moe-*")
    assert run(load_config([*COMMON, "train.steps=12", "ffn=moe", "ffn.top_k=1"])).path != stopped
    folder = run(load_config([f"experiment={stopped}/config.yaml"]))
    assert folder.path == stopped and folder.result.test_loss == pytest.approx(2.612860, abs=1e-4)


def test_repeating_a_study_trains_nothing_and_a_new_arm_is_scored_alike(project, cli):
    folder = Path("studies/study-d28447c8")
    before = rows(folder / "runs.csv"), rows(folder / "results.csv")
    status, out, _ = cli("study", *STUDY)
    assert status == 0 and "validation loss" not in out and list(Path("studies").iterdir()) == [folder]
    assert rows(folder / "runs.csv") == before[0]
    for old, new in zip(before[1], rows(folder / "results.csv"), strict=True):
        assert all(new[key] == old[key] or float(new[key]) == pytest.approx(float(old[key])) for key in old)
    assert cli("study", *STUDY, "study.variants=[relu,swiglu,gelu]")[0] == 0
    assert [arm.config.train.eval_by_context for arm in load_study(folder).arms] == [True] * 3


def test_a_run_on_text_that_is_now_read_differently_resumes_on_its_tokens(project, capsys):
    (stopped,) = Path("runs").glob("gelu-*")
    settings = [*COMMON, "train.steps=12", "data.path=own_splits"]
    folder = run(load_config(settings))
    assert folder.path == stopped and folder.result.test_loss == pytest.approx(2.860307, abs=1e-4)
    assert "now read differently" in capsys.readouterr().out
    assert run(load_config(settings)).identity.data != folder.identity.data  # once it has ended, the new reading


def assert_finished_opens_and_stopped_resumes(cli, *moved):
    assert load_run("finished", trust_code=True).model.blocks[0].ffn.scale == 2
    status, out, _ = cli("train", "experiment=stopped/config.yaml", "run_dir=stopped", "--trust-code", *moved)
    assert status == 0 and "Resuming from step 6" in out
    assert RunFolder("stopped").result.test_loss == pytest.approx(RunFolder("finished").result.test_loss, abs=1e-4)


def test_format_2_opens_resumes_and_is_not_trained_again(cli):
    shutil.copytree(STORED / "format-2", ".", dirs_exist_ok=True)
    assert_finished_opens_and_stopped_resumes(cli)
    (folder,) = Path("studies").iterdir()
    before = rows(folder / "runs.csv")
    ladder = "study.ladder=[4,8]", "study.tokens_per_param=0.2", "study.margin=0.5"
    status, out, _ = cli("study", *(item for item in STUDY if item != "train.steps=4"), *ladder)
    assert status == 0 and "validation loss" not in out and rows(folder / "runs.csv") == before


def test_format_3_opens_resumes_and_is_not_trained_again(cli):
    shutil.copytree(STORED / "format-3", ".", dirs_exist_ok=True)
    assert_finished_opens_and_stopped_resumes(cli)
    for folder, more in ("study", ["data.path=text.txt"]), ("command_study", []):
        before = rows(f"{folder}/runs.csv")
        repeat = f"study={folder}/study.yaml", f"study.dir={folder}", "study.report=false", "--trust-code"
        status, out, _ = cli("study", *repeat, *more)
        assert status == 0 and "No run needs training" in out and rows(f"{folder}/runs.csv") == before
    assert [row["score"] for row in load_study("study").scores] == ["int8"] * 2


def test_format_4_opens_resumes_and_is_not_trained_again(cli):
    shutil.copytree(STORED / "format-4", ".", dirs_exist_ok=True)
    assert_finished_opens_and_stopped_resumes(cli, "data.path=text.txt")
    before = rows("study/runs.csv"), rows("study/checks.csv")
    repeat = "study=study/study.yaml", "study.dir=study", "study.report=false", "data.path=text.txt", "--trust-code"
    status, out, _ = cli("study", *repeat)
    assert status == 0 and "No run needs training" in out and rows("study/runs.csv") == before[0]
    assert [float(row["diff"]) for row in before[1]] == [row["diff"] for row in load_study("study").checks]
    assert load_study("study").arms[1].finished[0].folder.details["nonlinearity"]
    assert load_study("command_study").results[1]["diff"] == pytest.approx(0.2)


@pytest.fixture
def notebook():
    """What 3ba4fa0 stored of a class typed in a notebook: two runs, and a study that tuned its LRs on a grid."""
    if sys.version_info[:2] != (3, 11):
        pytest.skip("the class was stored as the bytecode of Python 3.11")
    shutil.copytree(STORED / "format-2-notebook", ".", dirs_exist_ok=True)
    shutil.copy(STORED / "format-2" / "text.txt", ".")


def test_a_class_from_a_notebook_opens_and_resumes(notebook, cli):
    assert type(load_run("finished", trust_code=True).model.blocks[0].ffn).__name__ == "MishGLU"
    status, out, _ = cli("train", "experiment=stopped/config.yaml", "run_dir=stopped", "--trust-code")
    assert status == 0 and "Resuming from step 6" in out
    assert RunFolder("stopped").result.test_loss == pytest.approx(RunFolder("finished").result.test_loss, abs=1e-4)


def test_a_tuned_study_from_a_notebook_keeps_its_lrs_and_trains_nothing(notebook, cli):
    (folder,) = Path("studies").iterdir()
    before = rows(folder / "runs.csv")
    search = "study.variants=[relu,mishglu]", "study.lrs=[0.05,0.1,0.2]", "study.extend=1", "train.steps=12"
    exec(compile(Path("cell.py").read_text(), "<cell>", "exec"), {"__name__": "__main__"})
    _, out, _ = cli("study", *STUDY, *search)
    assert "validation loss" not in out and list(Path("studies").iterdir()) == [folder]
    for old, new in zip(before, rows(folder / "runs.csv"), strict=True):
        assert old.items() <= new.items()


def test_a_grid_study_that_was_stopped_goes_on_at_its_lrs(notebook, cli):
    (folder,) = Path("studies").iterdir()
    before = rows(folder / "runs.csv")
    shutil.rmtree(folder / before[-1]["run_dir"])
    search = "study.variants=[relu,mishglu]", "study.lrs=[0.05,0.1,0.2]", "study.extend=1", "train.steps=12"
    exec(compile(Path("cell.py").read_text(), "<cell>", "exec"), {"__name__": "__main__"})
    status, out, _ = cli("study", *STUDY, *search, "study.tuning=grid", "study.report=false")
    assert status == 0 and out.count("validation loss") == 1
    assert {row["run_dir"] for row in rows(folder / "runs.csv")} >= {row["run_dir"] for row in before[:-1]}
    assert [row["lr"] for row in rows(folder / "runs.csv")][-4:] == [row["lr"] for row in before][-4:]
