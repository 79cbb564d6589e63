"""What a variant or a score reads, keeps or patches must not give a wrong result."""

import json
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F  # noqa: F401  (for `eval`)

import mini_transformer  # noqa: F401
from helpers import ROOT, finish, record, run, start, stop_at
from mini_transformer import InputError, load_run, load_study
from mini_transformer.errors import Interrupted
from mini_transformer.storage.folder import RunFolder

HEAD = """
import os, pathlib, signal
import torch, torch.nn.functional as F
from mini_transformer import PlainFFN, register_ffn, register_score
"""
OWN = "ffn=own", "ffn.module=own.py"


def write(body):
    Path("own.py").write_text(HEAD + body)


def test_a_study_has_one_precision(study, monkeypatch):
    def precisions(folder):
        return {RunFolder(path).result.precision for path in Path(folder, "runs").iterdir()}

    for native, arms, folder in ("bf16", "[gelu]", "a"), ("fp32", "[gelu,relu]", "a"), ("fp32", "[gelu]", "b"):
        monkeypatch.setattr("mini_transformer.study.plan_training.native_precision", lambda _, native=native: native)
        study("precision=auto", f"study.variants={arms}", f"study.dir={folder}", "study.report=false")
    assert (precisions("a"), precisions("b")) == ({"bf16"}, {"fp32"})


def test_runs_in_two_precisions_are_two_runs(make, monkeypatch):
    runs = []
    for native in "bf16", "fp32":
        monkeypatch.setattr("mini_transformer.run.spec.native_precision", lambda _, native=native: native)
        runs.append(run(make("precision=auto", "train.steps=2")))
    assert [folder.config.precision for folder in runs] == ["bf16", "fp32"]
    assert run(make("train.steps=2")).path == runs[1].path != runs[0].path


@pytest.mark.parametrize(
    "patch",
    [
        "F.gelu = F.relu",
        "torch.sigmoid = torch.tanh",
        "torch.Tensor.relu = lambda x: x",
        "torch.nn.Linear.forward = lambda self, x: x",
        "mini_transformer.Attention.forward = lambda self, x, rotate: x",
        "mini_transformer.model.ffn.GELU.forward = lambda self, x: x",
        "mini_transformer.training.optim.NEWTON_SCHULZ_STEPS = 1",
    ],
)
def test_a_file_that_patches_is_refused_and_leaves_nothing_behind(make, patch):
    target = patch.partition(" = ")[0]
    before = eval(target)
    write(f"import torch, mini_transformer\n{patch}")
    with pytest.raises(InputError, match=f"patches .*{target.rpartition('.')[2]}.*register_attention"):
        run(make("ffn.module=own.py"))
    assert eval(target) == before


@pytest.mark.slow
def test_a_file_that_imports_transformers_is_no_patch():
    assert "FFN llama" in finish(start("params", "ffn=llama", f"ffn.module={ROOT / 'docs/examples/library_ffns.py'}"))


@pytest.mark.real_workers
def test_a_patch_that_one_arm_makes_in_training_does_not_reach_another(study, make):
    write("""
gelu = F.gelu
@register_ffn("own")
class Own(PlainFFN):
    def activation(self, x):
        if __import__("multiprocessing").parent_process():
            F.gelu = lambda x, **_: 3 * gelu(x)
        return F.silu(x)
""")
    study("ffn.module=own.py", "study.variants=[own,gelu]", "study.seeds=1", "study.dir=s", "study.report=false")
    in_study = RunFolder(next(Path("s/runs").glob("gelu-*-s1-*")))
    assert in_study.result.test_loss == run(make("train.steps=6", "seed=1")).result.test_loss


def test_a_score_is_measured_afresh(study, monkeypatch):
    write("""
@register_score("read", higher_is_better=False)
def read(run):
    return float(pathlib.Path("value.txt").read_text()) + float(os.environ["ADDED"])
""")
    for value, added in (1, 0), (2, 0), (2, 5):
        Path("value.txt").write_text(str(value))
        monkeypatch.setenv("ADDED", str(added))
        study("ffn.module=own.py", "study.variants=[gelu]", "study.seeds=1", "study.scores=read", "study.dir=s")
        assert [list(RunFolder(path).scores.values()) for path in Path("s/runs").iterdir()] == [[value + added]]


MIDWAY = """
@register_ffn("own")
class Own(PlainFFN):
    steps, gain = 0, 1.0

    def activation(self, x):
        return self.gain * F.relu(x)

    def after_step(self):
        self.steps += 1
        if self.steps == 5:
            self.gain = float(pathlib.Path("gain.txt").read_text())
        if self.steps == 7 and os.environ.get("STOP"):
            os.kill(os.getpid(), signal.SIGTERM)
"""


@pytest.fixture(params=[".", "/dev/shm"])
def in_folder(request, monkeypatch):
    """Clusters keep data in shared memory, which lies among the devices."""
    if not Path(request.param).is_dir():
        pytest.skip(f"needs {request.param}")
    with tempfile.TemporaryDirectory(dir=Path(request.param).absolute()) as folder, monkeypatch.context() as patch:
        patch.chdir(folder)
        yield


def test_a_file_that_is_read_only_midway(make, in_folder):
    write(MIDWAY)
    runs = []
    for gain in 2, 3, 2:
        Path("gain.txt").write_text(str(gain))
        runs.append(run(make(*OWN, "train.steps=8")))
    assert runs[0].path == runs[2].path != runs[1].path and runs[0].result.test_loss != runs[1].result.test_loss


GAIN_FROM_THE_ENVIRONMENT = """
import time
STARTED = time.time()

@register_ffn("own")
class Own(PlainFFN):
    def activation(self, x):
        return float(os.environ.get("GAIN", 1)) * F.relu(x)
"""


def test_a_run_whose_model_gives_other_logits_is_neither_reused_nor_loaded(make, monkeypatch):
    write(GAIN_FROM_THE_ENVIRONMENT)
    config = make(*OWN, "train.steps=2")
    first = run(config).path
    monkeypatch.setenv("GAIN", "2")
    assert run(config).path == run(config).path != first
    with pytest.raises(InputError, match="cannot be loaded"):
        _ = load_run(first).model
    monkeypatch.delenv("GAIN")
    assert run(config).path == first


def test_a_run_resumed_with_an_edited_part_loads_with_the_edit_and_keeps_the_first_copy(make):
    write(GAIN_FROM_THE_ENVIRONMENT)
    stop_at(make(*OWN, "train.steps=4", "run_dir=run"), 2)
    write(GAIN_FROM_THE_ENVIRONMENT.replace("F.relu", "F.elu"))
    run(make(*OWN, "train.steps=4", "run_dir=run", "reuse=any_code"))
    assert load_run("run").model.blocks[0].ffn.activation(torch.tensor(-1.0)) < 0
    assert "F.relu" in Path("run/ffn_code.1/own.py").read_text()


def test_an_arm_whose_file_changed_between_its_runs_gets_no_verdict(study):
    write(MIDWAY)
    Path("gain.txt").write_text("2")
    study("ffn.module=own.py", "study.variants=[gelu,own]", "study.dir=s", "study.report=false")
    reads = next(Path("s/runs").glob("own-*/reads.json"))
    reads.write_text(json.dumps(json.loads(reads.read_text()) | {"files": {"gain.txt": "another"}}))
    assert "gain.txt changed while" in load_study("s").arms[1].difference.reason


def test_state_in_python_survives_a_stop(make, monkeypatch):
    write(MIDWAY)
    Path("gain.txt").write_text("2")
    run(make(*OWN, "train.steps=12", "run_dir=whole"))
    monkeypatch.setenv("STOP", "1")
    with pytest.raises(Interrupted):
        run(make(*OWN, "train.steps=12", "run_dir=stopped"))
    monkeypatch.delenv("STOP")
    run(make(*OWN, "train.steps=12", "run_dir=stopped"))
    assert record("stopped") == record("whole")


def test_a_library_on_the_path_is_not_copied_and_an_edit_to_it_is_seen(make):
    Path("elsewhere/big").mkdir(parents=True)
    Path("elsewhere/big/__init__.py").write_text("GAIN = 1.0\ndef never(): from big import rest")
    Path("elsewhere/big/rest.py").write_text("this is not Python")
    sys.path.append(str(Path("elsewhere").absolute()))
    write("""
import big

@register_ffn("own")
class Own(PlainFFN):
    def activation(self, x):
        return big.GAIN * F.relu(x)
""")
    try:
        first = run(make(*OWN, "train.steps=2"))
        assert list(first.code.files) == ["own.py"]
        Path("elsewhere/big/__init__.py").write_text("GAIN = 2.25")
        del sys.modules["big"]
        assert run(make(*OWN, "train.steps=2")).path != first.path
    finally:
        sys.modules.pop("big", None)
