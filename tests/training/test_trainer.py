"""What may not change a run's result, and what must end it."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from helpers import ROOT, WRITTEN, finish, record, run, shared, steps_logged, wait_for
from mini_transformer import InputError, load_config, load_run
from mini_transformer.storage.folder import RunFolder
from mini_transformer.training.device import Hardware


def losses(folder):
    return [row["loss"] for row in folder.metrics] + [folder.result.val_loss, folder.result.test_loss]


@pytest.mark.parametrize("ffn", ["swiglu", "moe"])
def test_watching_changes_no_weight(make, ffn):
    settings = "train.eval_every=1", "train.eval_every=7 train.checkpoint_every=3", "train.diagnostics=false"
    folders = [run(make(f"ffn={ffn}", "model.dropout=0.1", f"run_dir={i}", *s.split())) for i, s in enumerate(settings)]
    assert len({record(folder.path)[3] for folder in folders}) == 1
    assert [len(folder.probes) for folder in folders] == [40, 6, 0]


@pytest.mark.parametrize(
    ("common", "change"),
    [
        ("optim.z_loss=0.01", "train.micro_batch_size=3"),
        ("ffn=moe", "train.micro_batch_size=1"),
        ("model.dropout=0.1", "train.activation_checkpointing=true"),
        pytest.param(
            "model.n_layers=1",
            "compile=true",
            marks=[pytest.mark.slow, pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")],
        ),
    ],
)
def test_changes_nothing_but_rounding(make, common, change):
    plain, other = run(make(common, "run_dir=a")), run(make(common, change, "run_dir=b"))
    assert losses(other) == pytest.approx(losses(plain), abs=1e-3)
    assert other.metrics[0]["grad_norm"] == pytest.approx(plain.metrics[0]["grad_norm"], rel=1e-5)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("variant", ["arch=gpt2", "ffn=swiglu", "ffn=polynorm", "ffn=moe"])
def test_mixed_precision_tracks_fp32(make, precision, variant):
    full, mixed = run(make(variant)), run(make(variant, f"precision={precision}"))
    assert mixed.result.precision == precision and losses(mixed) != losses(full)
    assert losses(mixed) == pytest.approx(losses(full), abs=0.05)


def test_an_fp16_overflow_is_a_skipped_step_and_no_divergence(make):
    folder = run(make("precision=fp16", "arch=gpt2", "train.batch_size=1", "model.context=2"))
    assert folder.result.status == "finished" and folder.result.events["skipped"] > 0
    assert folder.events[0]["reason"] == "fp16 overflow" and folder.metrics[0]["grad_norm"] is None


def test_a_diverged_run_keeps_its_last_good_checkpoint(make):
    folder = run(make("optim=adamw", "optim.lr=1e8", "ffn=relu2", "optim.warmup=20", "train.checkpoint_every=1"))
    assert folder.result.status == "diverged" and folder.result.val_loss is None
    assert folder.events[-1]["kind"] == "diverged" and not (folder.path / "model.safetensors").exists()
    assert all(weight.isfinite().all() for weight in load_run(folder.path).model.parameters())


def test_figures_read_in_batches_as_on_a_gpu_give_the_same_record(make, monkeypatch):
    run(make("run_dir=a", "train.steps=37", "train.eval_every=15"))
    build = Hardware.__init__
    monkeypatch.setattr(
        Hardware, "__init__", lambda self, *given: build(self, *given) or setattr(self, "read_every", 10)
    )
    run(make("run_dir=b", "train.steps=37", "train.eval_every=15"))
    assert record("a") == record("b")


def test_auto_is_fp32_and_eager_without_native_bf16(make, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    chosen = Hardware(make("precision=auto", "train.steps=1e5"))
    assert (chosen.precision, chosen.compiled) == ("fp32", False)


def test_compiling_without_a_compiler_is_refused(make, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(InputError, match=r"C\+\+ compiler"):
        Hardware(make("compile=true"))


def test_running_out_of_memory_names_the_micro_batch(make):
    with pytest.raises(InputError, match="train.micro_batch_size"), Hardware(make()).activate():
        torch.empty(2**50)


def torchrun(*overrides):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    line = [*launcher, ROOT / "scripts" / "train.py", *overrides]
    return subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def test_two_ranks_match_one_process(make, tiny):
    settings = (
        WRITTEN,
        "model.n_layers=3",
        "ffn.layers=[moe,idle,balanced]",
        "train.micro_batch_size=1",
        "model.dropout=0.1",
    )
    out = finish(torchrun(*tiny, *settings, "data.cache_dir=cache"))
    assert out.count("Preparing") <= 1 and out.count("Finished") == 1
    (two,) = map(RunFolder, Path("runs").iterdir())
    assert two.result.hardware["processes"] == 2
    assert losses(two) == pytest.approx(losses(run(make(*settings, "run_dir=one"))), abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("signum", [signal.SIGUSR1, signal.SIGTERM])
def test_a_run_stopped_on_two_ranks_resumes_on_one(make, tiny, signum):
    """torchrun forwards SIGTERM, and dies of SIGUSR1."""
    settings = "train.steps=150", "optim.lr=0.002"
    process = torchrun(*tiny, *settings, "run_dir=two")
    wait_for(lambda: steps_logged("two") >= 10, process)
    process.send_signal(signum)
    process.communicate(timeout=60)
    assert RunFolder("two").result.status == "interrupted"
    assert losses(run(make(*settings, "run_dir=two"))) == pytest.approx(losses(run(make(*settings))), abs=2e-3)


@pytest.mark.slow
def test_nanogpts_cpu_recipe():
    result = run(load_config(["experiment=nanogpt_cpu", f"data.path={shared('tinyshakespeare.txt')}"])).result
    assert result.params["total"] == 804_096 and result.val_loss == pytest.approx(1.88, abs=0.03)
