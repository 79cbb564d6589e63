"""Tune, then confirm. What has been run is found again by its folder, so repeating a study only fills the gaps."""

import math
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from mini_transformer.console import progress, say
from mini_transformer.errors import Interrupted
from mini_transformer.storage.files import FORMAT, locked, to_json, write_atomic
from mini_transformer.study.cluster import Cluster
from mini_transformer.study.plan import Job, Plan
from mini_transformer.study.spec import Spec
from mini_transformer.study.workers import Workers
from mini_transformer.training.loop import STOP_SIGNALS


def conduct(spec: Spec, dry_run: bool = False) -> tuple[Path, int]:
    """Returns the study's folder, and how many runs failed for a reason other than divergence."""
    plan = Plan(spec)
    plan.show()
    if dry_run:
        plan.estimate()
        return plan.folder, 0
    launcher = Workers(plan) if spec.config.launcher == "local" else Cluster(plan)
    with locked(plan.folder), _stop_on_signals(), closing(launcher), progress("Study", 1000) as update:
        study = Study(plan, launcher, update)
        lrs = study.tune()
        seeds = range(1, spec.config.seeds + 1)
        study.run([plan.job(arm, lrs[arm.name], n) for n in seeds for arm in spec.arms if arm.name in lrs])
    return plan.folder, len(study.failed)


def best_lr(losses: dict[float, float]) -> float:
    """The lower LR wins a tie, as when all diverged."""
    return min(losses, key=lambda lr: (losses[lr], lr))


def next_lr(losses: dict[float, float]) -> float | None:
    """If the best LR is at an edge of those tried, the one a step beyond it."""
    lrs, best = sorted(losses), best_lr(losses)
    neighbour = {lrs[0]: lrs[1], lrs[-1]: lrs[-2]}.get(best)
    return neighbour and float(f"{best * best / neighbour:.3g}")


class Study:
    def __init__(self, plan: Plan, launcher: Workers | Cluster, update: Callable[[int, str], None]) -> None:
        self.plan, self.launcher, self.update = plan, launcher, update
        self.jobs: list[Job] = []
        self.failed: set[Path] = set()
        self.finished = 0  # runs made by this process

    def tune(self) -> dict[str, float]:
        """Each arm's best LR on validation loss. An arm with a failed run gets none, rather than a lesser search."""
        arms = self.plan.spec.arms
        losses: dict[str, dict[float, float]] = {arm.name: {} for arm in arms if len(arm.lrs) > 1}
        wave = [self.plan.job(arm, lr, 0) for arm in arms if arm.name in losses for lr in arm.lrs]
        for _ in range(self.plan.study.extend + 1):
            self.run(wave)
            for job in wave:
                if job.folder.path in self.failed:
                    losses.pop(job.arm, None)
                elif job.arm in losses and (result := job.folder.result):
                    losses[job.arm][job.config.optim.lr] = math.inf if result.val_loss is None else result.val_loss
            wave = [
                self.plan.job(arm, lr, 0) for arm in arms if arm.name in losses and (lr := next_lr(losses[arm.name]))
            ]
        fixed = {arm.name: arm.lrs[0] for arm in arms if len(arm.lrs) == 1}
        return fixed | {name: best_lr(tried) for name, tried in losses.items()}

    def run(self, jobs: list[Job]) -> None:
        self.jobs += jobs
        self._record()
        todo = list({job.folder.path: job for job in jobs if not job.folder.ended}.values())  # twin arms share runs
        later = sum(map(self.plan.run_count, self.plan.spec.arms)) - len(self.jobs)
        if jobs and jobs[0].stage == "tune":
            later = self.plan.study.seeds * len(self.plan.spec.arms)
        left = len(todo) + max(later, 0)
        for outcomes, running in self.launcher.run(todo):
            for job, error in outcomes:
                self.finished, left = self.finished + 1, left - 1
                if error or (result := job.folder.result) is None:
                    self.failed.add(job.folder.path)
                    say(f"{job} failed: {error}", "red")
                else:
                    say(
                        f"{job}: "
                        + ("diverged" if result.val_loss is None else f"validation loss {result.val_loss:.4f}")
                    )
            done, total = self.finished + sum(map(_fraction_done, running)), self.finished + left
            self.update(round(1000 * done / total), f"{self.finished}/{total} runs")

    def _record(self) -> None:
        spec, folder = self.plan.spec, self.plan.folder
        runs = [
            {"variant": job.arm, "stage": job.stage, "seed": job.config.seed, "lr": job.config.optim.lr}
            | {"run_dir": job.folder.path.relative_to(folder.absolute()).as_posix()}
            for job in self.jobs
        ]
        study = {"format": FORMAT, "name": spec.config.name, "baseline": spec.baseline.name, "seeds": spec.config.seeds}
        write_atomic(folder / "study.json", to_json(study | {"arms": [arm.name for arm in spec.arms], "runs": runs}, 1))


def _fraction_done(job: Job) -> float:
    """From the last row of the run's log, which works for a run on another machine too."""
    try:
        with (job.folder.path / "metrics.jsonl").open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 1024, 0))
            return int(file.read().rpartition(b'{"step": ')[2].partition(b",")[0]) / job.config.train.steps
    except (OSError, ValueError):
        return 0.0


@contextmanager
def _stop_on_signals() -> Iterator[None]:
    def stop(signum: int, _: Any) -> None:
        for number in before:
            signal.signal(number, signal.SIG_IGN)  # until the workers have saved
        say("Stopping the runs. Repeat the command to go on.")
        raise Interrupted(signum)

    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    before = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
