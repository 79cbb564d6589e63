"""The same runs as Slurm job arrays, through submitit."""

import signal
import sys
import time
from contextlib import suppress
from typing import Any

from mini_transformer.errors import InputError, Interrupted, first_line
from mini_transformer.study.plan import Job, Plan
from mini_transformer.study.workers import Ended, Progress, run_job

DEFAULTS = {"timeout_min": 240, "cpus_per_task": 1}
SLURM_ONLY = (
    "partition",
    "account",
    "qos",
    "constraint",
    "gres",
    "array_parallelism",
    "additional_parameters",
    "setup",
)
MAX_REQUEUES = 100


class Task:
    def __call__(self, job: Job) -> str | None:
        try:
            return run_job(job)
        except Interrupted as stop:
            # The run has saved. Slurm sends SIGUSR2 ahead of the time limit, and submitit's handler then requeues the
            # job. After SIGTERM, Slurm itself requeues a job that it preempted, and not one that was cancelled.
            if stop.signum == signal.SIGUSR2:
                signal.raise_signal(signal.SIGUSR2)
            sys.exit(128 + stop.signum)

    def checkpoint(self, job: Job) -> Any:
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, job)


class Cluster:
    def __init__(self, plan: Plan) -> None:
        try:
            import submitit
        except ImportError:
            raise InputError('study.launcher needs submitit. In the clone, run: pip install ".[slurm]"') from None
        self.pending: dict[Any, Job] = {}
        given = plan.study.slurm or {}
        options = {"name": "mini-transformer", **DEFAULTS} | {
            f"slurm_{k}" if k in SLURM_ONLY else k: v for k, v in given.items()
        }
        if plan.study.workers:
            options.setdefault("slurm_array_parallelism", plan.study.workers)
        try:
            cluster = plan.study.launcher.removeprefix("submitit_")
            self.executor = submitit.AutoExecutor(plan.folder / "logs", cluster, slurm_max_num_timeout=MAX_REQUEUES)
            self.executor.update_parameters(**options)
        except (RuntimeError, NameError, ValueError, AssertionError) as error:
            raise InputError(
                f"Cannot use study.launcher={plan.study.launcher}: {' '.join(str(error).split())}"
            ) from None

    def run(self, jobs: list[Job]) -> Progress:
        if not jobs:
            return
        try:
            self.pending = dict(zip(self.executor.map_array(Task(), jobs), jobs))
        except RuntimeError as error:
            raise InputError(f"Slurm refused the jobs: {first_line(error)}. Check study.slurm.") from None
        while self.pending:
            time.sleep(1)
            ended = [handle for handle in self.pending if handle.done()]
            yield [self._outcome(handle) for handle in ended], list(self.pending.values())

    def _outcome(self, handle: Any) -> Ended:
        job = self.pending.pop(handle)
        try:
            return job, handle.result()
        except RuntimeError as error:
            return job, f"{first_line(error)}. See {handle.paths.stderr}"

    def close(self) -> None:
        for handle in self.pending:
            with suppress(Exception):
                handle.cancel(check=False)
