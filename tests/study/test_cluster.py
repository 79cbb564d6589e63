"""Slurm's side of a study, against stand-ins for its commands. test_conduct.py has the test on a real Slurm."""

import os
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import submitit

from mini_transformer.config.compose import parse
from mini_transformer.errors import Interrupted
from mini_transformer.stats.search import PlannedRun
from mini_transformer.study import cluster
from mini_transformer.study.commands import Command
from mini_transformer.study.plan_training import plan_training
from mini_transformer.study.spec import load_study_spec

COMMANDS = {
    "srun": "",
    "scancel": "",
    "scontrol": "echo 'MaxArraySize            = 2'",
    "sbatch": 'grep -e --array "$1" >> arrays; echo Submitted batch job 7',
    "sacct": "echo 'JobID|State|NodeList'; echo '7_0|SUSPENDED|n'; echo '7_1|PREEMPTED|n'",
    "squeue": "echo >> looks; [ $(wc -l < looks) -gt 3 ] || echo 7_0",
}


@pytest.fixture
def plan(tiny, monkeypatch):
    for name, script in COMMANDS.items():
        Path(name).write_text(f"#!/bin/sh\n{script}\n")
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(cluster, "QUEUE_SECONDS", 0)
    monkeypatch.setattr(cluster.time, "sleep", lambda _: None)
    beyond_this_node = "device=cuda", "compile=true", "train.batch_size=1e9"
    return plan_training(
        load_study_spec(parse([*tiny, *beyond_this_node, "study.variants=[relu]", "study.launcher=slurm"]))
    )


def test_a_suspended_job_is_awaited_a_preempted_one_is_not_and_arrays_fit(plan):
    jobs = [plan.job(PlannedRun("relu", "confirm", 0.01, seed)) for seed in (1, 2, 3, 4)]
    ended = [
        [job.run.seed for job, end in outcomes if "left the queue" in end.error]
        for outcomes, _ in cluster.Cluster(plan.study, plan.folder).run(jobs)
    ]
    assert ended[:5] == [[], [2], [], [], [1]] and sorted(sum(ended, [])) == [1, 2, 3, 4]
    assert Path("arrays").read_text().count("--array=0-1") == 2


def test_a_plan_says_when_slurm_is_asked_for_no_gpu(tiny, cli):
    command = "study", *tiny, "study.variants=[relu]", "study.launcher=slurm", "--dry-run"
    assert "ask for no GPU" in cli(*command, "device=auto")[1]
    for meant in (
        ["device=cpu"],
        ["device=auto", "study.slurm.gpus_per_node=1"],
        ["device=auto", "study.slurm.gres=gpu"],
    ):
        assert "no GPU" not in cli(*command, *meant)[1]
    assert load_study_spec({"study": "ladder_gpu"}).config.slurm == {"gpus_per_node": 1}


def test_submitits_local_executor_leaves_the_gpus_visible(cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    command = "sh -c 'printenv CUDA_VISIBLE_DEVICES' {seed}"
    Path("s.yaml").write_text(f"variants: [a]\nseeds: 1\npattern: '[0-9]'\nhigher_is_better: false\ncommand: {command}")
    assert cli("study", "study=s.yaml", "study.launcher=submitit_local", "study.dir=s", "study.report=false")[0] == 0
    assert next(Path("s").glob("runs/*/output.log")).read_text().strip() == "3"


def test_only_a_run_that_saves_is_requeued(plan, monkeypatch):
    def stopped(job):
        raise Interrupted(signal.SIGUSR2)

    monkeypatch.setattr(cluster, "run_job", stopped)
    training = plan.job(PlannedRun("relu", "confirm", 0.01, 1))
    command = replace(training, task=Command.__new__(Command))
    assert cluster.SlurmTask().checkpoint(training) and not cluster.SlurmTask().checkpoint(command)
    assert "Raise study.slurm.timeout_min" in cluster.SlurmTask()(command).error


def test_jobs_do_not_inherit_the_allocation_that_submits_them(plan, monkeypatch):
    Path("sbatch").write_text(Path("sbatch").read_text().replace("\n", "\nenv > inherited\n", 1))
    for name in "SLURM_MEM_PER_CPU", "SLURM_CONF", "SBATCH_ACCOUNT":
        monkeypatch.setenv(name, "1")
    next(cluster.Cluster(plan.study, plan.folder).run([plan.job(PlannedRun("relu", "confirm", 0.01, 1))]))
    names = {line.partition("=")[0] for line in Path("inherited").read_text().splitlines()}
    assert {"SLURM_CONF", "SBATCH_ACCOUNT"} <= names and "SLURM_MEM_PER_CPU" not in names
    assert os.environ["SLURM_MEM_PER_CPU"] == "1"


def test_a_jobs_own_error_is_told():
    handle = submitit.LocalExecutor("logs").submit(int, "no number")
    handle.wait()
    assert cluster._outcome(handle).error.startswith("ValueError: invalid literal")


def test_submitits_local_executor_keeps_to_the_workers(cli):
    command = "sh -c 'mkdir busy && sleep 0.3 && rmdir busy && echo $0' {seed}"
    Path("s.yaml").write_text(
        f"variants: [a]\nseeds: 2\nworkers: 1\npattern: '[0-9]'\nhigher_is_better: false\ncommand: {command}"
    )
    assert cli("study", "study=s.yaml", "study.launcher=submitit_local", "study.report=false")[0] == 0


def test_a_dry_run_shows_the_script_that_sbatch_then_gets(plan, tiny, cli):
    keys = "study.launcher=slurm", "study.slurm.partition=gpu", "study.slurm.timeout_min=7", "study.slurm.exclude=n1"
    command = *tiny, "study.variants=[relu]", "study.lrs=0.01", "study.seeds=2", *keys
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", "")  # as on a laptop
        status, out, _ = cli("study", *command, "--dry-run")
    assert status == 0 and "#SBATCH --time=7" in out and not Path("studies").exists()
    Path("sbatch").write_text('#!/bin/sh\ncp "$1" submitted; echo Submitted batch job 7\n')
    plan = plan_training(load_study_spec(parse(command)))
    next(cluster.Cluster(plan.study, plan.folder).run(list(map(plan.job, plan.design.follow({}).next_runs))))
    assert Path("submitted").read_text() in out


@pytest.mark.parametrize("flags", [["--dry-run"], []])
def test_a_key_that_submitit_does_not_know_is_refused(tiny, cli, flags):
    status, _, error = cli(
        "study", *tiny, "study.variants=relu", "study.launcher=slurm", "study.slurm.timeout_mins=9", *flags
    )
    assert status == 2 and "Did you mean 'timeout_min'" in error and not Path("studies").exists()
