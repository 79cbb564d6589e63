import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from scipy import stats

from helpers import finish, rows, start, steps_logged, wait_for
from mini_transformer import PlainFFN, load_study, register_ffn

pytestmark = pytest.mark.real_workers

STUDY = "study.variants=[relu,swiglu,none]", "study.lrs=[0.002,0.004]", "study.extend=1", "study.seeds=3"


def assert_table_follows_from_runs(folder):
    """results.csv, worked out again from runs.csv with scipy alone."""
    runs, results = rows(folder / "runs.csv"), {row["variant"]: row for row in rows(folder / "results.csv")}
    losses = {}
    for name, result in results.items():
        tune, confirm = ([r for r in runs if (r["variant"], r["stage"]) == (name, s)] for s in ("tune", "confirm"))
        best = min(tune, key=lambda r: float(r["val_loss"] or "inf"))["lr"]  # it is at an edge, so there is no vertex
        assert {r["lr"] for r in confirm} == {best} == {result["lr"]}
        assert not {r["seed"] for r in tune} & {r["seed"] for r in confirm}
        losses[name] = [float(r["test_loss"]) for r in sorted(confirm, key=lambda r: int(r["seed"]))]
        assert float(result["loss_mean"]) == pytest.approx(np.mean(losses[name])) and int(result["n"]) == len(confirm)
    base = losses.pop(next(name for name, result in results.items() if result["verdict"] == "baseline"))
    tests, adjusted = {name: stats.ttest_rel(arm, base) for name, arm in losses.items()}, 0
    for rank, name in enumerate(sorted(tests, key=lambda name: tests[name].pvalue)):
        adjusted, diff = (
            max(adjusted, min((len(tests) - rank) * tests[name].pvalue, 1)),
            np.mean(losses[name]) - np.mean(base),
        )
        expected = np.std(losses[name], ddof=1), diff, *tests[name].confidence_interval(), adjusted
        assert [
            float(results[name][key]) for key in ("loss_sd", "diff", "ci_low", "ci_high", "p_holm")
        ] == pytest.approx(expected)
        assert (results[name]["verdict"], results[name]["lr_at_edge"]) == ("no verdict", "True")


def family(process):
    return psutil.Process(process.pid).children(recursive=True)


def assert_all_end(processes):
    deadline = time.monotonic() + 60
    while any(psutil.pid_exists(p.pid) and p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in processes):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def outcomes(folder):
    return [{key: value for key, value in row.items() if key != "tokens_per_second"} for row in rows(folder)]


@pytest.mark.parametrize("signum", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.slow)])
def test_a_study_whole_then_stopped_and_extended(tiny, cli, signum):
    overrides = [*STUDY, *tiny, "study.workers=2", "train.checkpoint_every=4", "train.steps=6"]
    status, out, _ = cli("study", *overrides, "study.dir=whole")
    assert status == 0 and out.index("Plan:") < out.index("(tune") and "No verdict on swiglu" in out
    assert_table_follows_from_runs(Path("whole"))
    assert {row["lr"] for row in rows("whole/runs.csv")} == {"0.002", "0.004", "0.008"}

    process = start("study", *overrides, "study.dir=broken")
    wait_for(lambda: len(list(Path("broken").glob("runs/*/model.safetensors"))) >= 10, process)
    children = family(process)
    if signum == signal.SIGINT:
        os.killpg(process.pid, signum)  # as a terminal does
    else:
        process.kill()
    finish(process, 130 if signum == signal.SIGINT else -signum)
    assert_all_end(children)
    status, out, _ = cli(
        "study", *overrides, "study.dir=broken", "study.seeds=4", "study.variants=[relu,swiglu,none,gelu]"
    )
    assert status == 0 and "relu (tune, lr 0.002" not in out and "gelu (tune, lr 0.002" in out
    assert "validation loss" not in cli("study", *overrides, "study.dir=broken")[1]
    for name in "runs.csv", "results.csv":
        assert outcomes(Path("broken", name)) == outcomes(Path("whole", name))


def test_one_failure_does_not_stop_the_rest(tiny, cli):
    Path("own.py").write_text(
        "import os\nfrom mini_transformer import PlainFFN, register_ffn\n"
        "@register_ffn('raises')\nclass A(PlainFFN):\n"
        "    def activation(self, x): raise ValueError('my bug')\n"
        "@register_ffn('dies')\nclass B(PlainFFN):\n"
        "    def activation(self, x): return x if len(x) != 4 else os._exit(9)\n"  # 4 is a training batch
    )
    in_a_notebook = {"activation": lambda _, x: x.sin(), "__module__": "__main__"}
    register_ffn("typed")(type("Typed", (PlainFFN,), in_a_notebook))
    arms = "study.variants=[relu,raises,dies,typed]", "ffn.module=own.py"
    status, out, error = cli("study", *arms, *tiny, "study.lrs=0.01", "study.seeds=1", "study.dir=s", "study.workers=2")
    assert status == 2 and "failed: 2" in error and "my bug" in out and "status 9" in out
    assert [(row["stage"], row["status"]) for row in rows("s/runs.csv")] == [
        ("confirm", status) for status in ("finished", "failed", "failed", "finished")
    ]


PAIR = "study.variants=[relu,swiglu]", "study.lrs=0.01", "study.seeds=1"


@pytest.mark.slow
def test_submitits_local_executor(tiny, cli):
    assert cli("study", *PAIR, *tiny, "study.variants=[relu]", "study.launcher=submitit_local", "study.dir=s")[0] == 0
    assert [(t.status, t.folder.config.wandb.group) for t in load_study("s").trials] == [("finished", "s")]


@pytest.mark.slurm
def test_slurm_with_a_job_requeued(tiny, cli):
    """tests/one_node_slurm.sh sets up what it needs."""
    assert shutil.which("sbatch")
    overrides = [*PAIR, *tiny, "study.seeds=2", "train.steps=1000", "train.eval_every=0"]
    process = start("study", *overrides, "study.launcher=slurm", "study.dir=slurm", "study.slurm.mem_gb=1")
    wait_for(lambda: any(steps_logged(folder) > 20 for folder in Path("slurm").glob("runs/*")), process)
    running = ["squeue", "--noheader", "--states=RUNNING", "--name=mini-transformer", "--format=%i"]
    job = subprocess.check_output(running, text=True).split()[0]
    log = Path(f"slurm/logs/{job}_0_log.out")
    wait_for(lambda: log.exists() and "Device:" in log.read_text(), process)
    time.sleep(1)
    with subprocess.Popen(["scancel", "--signal=USR2", job]) as scancel:  # what Slurm sends ahead of preemption
        wait_for(lambda: "Requeued job" in log.read_text(), process)
        scancel.kill()  # or it may try again, and signal the job's next life
    finish(process)
    assert "Resuming from step" in log.read_text()
    assert cli("study", *overrides, "study.dir=local", "study.workers=2")[0] == 0
    assert outcomes("slurm/runs.csv") == outcomes("local/runs.csv")


@pytest.mark.slow
def test_a_hung_variant_is_named_and_a_second_signal_ends_the_study_at_once(tiny):
    Path("own.py").write_text(
        "import time, pathlib\nfrom mini_transformer import PlainFFN, register_ffn\n"
        "@register_ffn('hangs')\nclass Hangs(PlainFFN):\n    def activation(self, x):\n"
        "        while len(x) == 4 and any(pathlib.Path().glob('s/runs/*/checkpoint-*')): time.sleep(1)\n"
        "        return x\n"
    )
    patient = "import sys, mini_transformer.study.workers as w, mini_transformer.study.conduct as c; "
    patient += "c.SILENT_SECONDS, w.SECONDS_TO_SAVE = 2, 1e4; from mini_transformer.cli import main; sys.exit(main())"
    settings = *tiny, "study.variants=[hangs]", "ffn.module=own.py", "study.lrs=0.01", "study.seeds=1", "study.dir=s"
    command = [sys.executable, "-u", "-c", patient, "study", *settings, "train.checkpoint_every=1"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert any(line.startswith("hangs (confirm") and "written nothing" in line for line in process.stdout)
    wait_for(lambda: any(Path().glob("s/runs/*/checkpoint-*")), process)
    children = family(process)
    process.send_signal(signal.SIGINT)
    assert any("second Ctrl-C" in line for line in process.stdout)
    time.sleep(0.5)
    process.send_signal(signal.SIGINT)
    finish(process, 130)
    assert_all_end(children)
