"""The same runs as Slurm job arrays, through submitit."""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

from mini_transformer.config.schema import Settings
from mini_transformer.errors import InputError, Interrupted, unknown
from mini_transformer.study.spec import StudyConfig
from mini_transformer.study.workers import Ended, Job, Progress, run_job

SLURM_DEFAULTS = {"timeout_min": 240, "cpus_per_task": 1}
MAX_REQUEUES = 100
VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
QUEUE_SECONDS = 20  # between checks of the queue


@dataclass
class SlurmTask:
    keeps_gpus: bool = False  # submitit's local executor would hide all of this machine's
    visible_gpus: str | None = None

    def __call__(self, job: Job) -> Ended:
        if self.keeps_gpus and self.visible_gpus is None:
            os.environ.pop(VISIBLE_GPUS, None)
        elif self.keeps_gpus:
            os.environ[VISIBLE_GPUS] = str(self.visible_gpus)
        try:
            return run_job(job)
        except Interrupted as stop:
            if stop.signum == signal.SIGUSR2 and not job.task.resumes:
                return Ended("it reached its time limit, and would restart from zero. Raise study.slurm.timeout_min.")
            # The run has saved. Slurm sends SIGUSR2 ahead of the time limit, and submitit's handler then requeues the
            # job. After SIGTERM, Slurm itself requeues a job that it preempted, and not one that was cancelled.
            if stop.signum == signal.SIGUSR2:
                signal.raise_signal(signal.SIGUSR2)
            sys.exit(128 + stop.signum)

    def checkpoint(self, job: Job) -> Any:
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, job) if job.task.resumes else None


def _ask(*command: str) -> str | None:
    """Runs a Slurm command, and returns its output, or None if Slurm does not answer."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return None


@contextmanager
def _outside_any_job() -> Iterator[None]:
    """A job that is submitted from inside another would inherit its allocation. The user's own settings stay."""
    from submitit.helpers import clean_env

    kept = {name: value for name, value in os.environ.items() if name.startswith(("SLURM_CONF", "SBATCH_"))}
    with clean_env():
        os.environ.update(kept)
        yield


def executor_options(study: StudyConfig) -> Settings:
    """Returns study.slurm as submitit takes it, and refuses a key that it does not know."""
    try:
        from submitit import AutoExecutor, LocalExecutor, SlurmExecutor
    except ImportError:
        raise InputError('study.launcher needs submitit. In the clone, run: pip install ".[slurm]"') from None
    general = AutoExecutor._valid_parameters()
    names = {key: key for key in general}  # by what the user may type, submitit's name for it
    for kind, own in ("local", LocalExecutor._valid_parameters()), ("slurm", SlurmExecutor._valid_parameters()):
        names |= {key: f"{kind}_{key}" for key in own - general}
        names |= {f"{kind}_{key}": f"{kind}_{key}" for key in own | general}
    options: Settings = {"name": "mini-transformer", **SLURM_DEFAULTS}
    if study.workers:
        options["slurm_array_parallelism"] = study.workers
    for key, value in (study.slurm or {}).items():
        if key not in names:
            raise unknown("key of study.slurm", key, sorted(names))
        options[names[key]] = value
    return options


def _executor(study: StudyConfig, folder: Path) -> Any:
    options = executor_options(study)
    from submitit import AutoExecutor

    try:
        executor = AutoExecutor(
            folder / "logs", study.launcher.removeprefix("submitit_"), slurm_max_num_timeout=MAX_REQUEUES
        )
        executor.update_parameters(**options)
    except (RuntimeError, NameError, ValueError, TypeError, AssertionError) as error:
        raise InputError(f"Cannot use study.launcher={study.launcher}: {' '.join(str(error).split())}") from None
    return executor


def submission_script(study: StudyConfig, folder: Path, jobs: int) -> str:
    """What sbatch would get for an array of so many jobs. submitit has no public way to say, nor one without Slurm."""
    with patch("submitit.SlurmExecutor.affinity", return_value=1):
        slurm = _executor(study, folder)._executor
    slurm.parameters["map_count"] = jobs if jobs > 1 else None
    return slurm._make_submission_file_text(slurm._submitit_command_str, uid="")


class Cluster:
    def __init__(self, study: StudyConfig, folder: Path) -> None:
        self.pending: dict[Any, Job] = {}
        self.slurm = study.launcher == "slurm"
        self.missing: set[Any] = set()  # from the queue, at the last check
        self.checked_at = time.monotonic()
        keeps_gpus = not self.slurm and "local_visible_gpus" not in executor_options(study)
        self.task, self.executor = SlurmTask(keeps_gpus, os.environ.get(VISIBLE_GPUS)), _executor(study, folder)
        limit = re.search(r"MaxArraySize\s*=\s*(\d+)", _ask("scontrol", "show", "config") or "") if self.slurm else None
        self.array_size = max(int(limit[1]), 1) if limit else 1000
        if not self.slurm:  # the local executor starts a whole array at once
            self.array_size = study.workers or os.cpu_count() or 1

    def run(self, jobs: list[Job]) -> Progress:
        for start in range(0, len(jobs), self.array_size):
            array = jobs[start : start + self.array_size]
            try:
                with _outside_any_job():
                    self.pending = dict(zip(self.executor.map_array(self.task, array), array))
            except RuntimeError as error:
                raise InputError(
                    f"Slurm refused the jobs: {' '.join(str(error).split())}. Check study.slurm."
                ) from None
            while self.pending:
                time.sleep(1)
                lost = self._lost() if self.slurm else {handle for handle in self.pending if handle.done()}
                over = [handle for handle in self.pending if handle in lost or handle.paths.result_pickle.exists()]
                yield [(self.pending.pop(handle), _outcome(handle)) for handle in over], list(self.pending.values())

    def _lost(self) -> set[Any]:
        """The jobs that were missing from the queue at two checks in a row. One that is suspended or requeued is in it.

        submitit's own test waits for ever on PREEMPTED, gives up on SUSPENDED, and needs accounting.
        """
        if time.monotonic() - self.checked_at < QUEUE_SECONDS:
            return set()
        self.checked_at = time.monotonic()
        if (queue := _ask("squeue", "--noheader", "--all", "--array", "--me", "--format=%i")) is None:
            return set()
        before, self.missing = self.missing, {handle for handle in self.pending if handle.job_id not in queue.split()}
        return before & self.missing

    def close(self) -> None:
        for handle in self.pending:
            with suppress(Exception):
                handle.cancel(check=False)


def _outcome(handle: Any) -> Ended:
    if not handle.paths.result_pickle.exists():
        return Ended(f"it left the queue unfinished: preempted, cancelled or killed. See {handle.paths.stderr}")
    try:
        return handle.result()
    except RuntimeError as error:
        trace = str(error).partition("You can check full logs")[0].strip("-\n")  # which ends with the cause
        return Ended(f"{trace.splitlines()[-1].rstrip('.')}. See {handle.paths.stderr}")
