"""Tune, then confirm. What has been run is found again by its folder, so repeating a study only fills the gaps."""

import itertools
import math
import os
import signal
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from mini_transformer.analysis.comparison import Comparison
from mini_transformer.console import progress, say, warn, warned
from mini_transformer.errors import Interrupted
from mini_transformer.storage.files import locked
from mini_transformer.storage.records import Placed, StudyRecord
from mini_transformer.storage.reports import claim_report
from mini_transformer.study import home
from mini_transformer.study.cluster import Cluster
from mini_transformer.study.plan import Job, Plan
from mini_transformer.study.workers import Workers
from mini_transformer.training.loop import STOP_SIGNALS


def conduct(plan: Plan) -> int:
    """Returns how many runs failed for a reason other than divergence."""
    launcher = Workers(plan) if plan.study.launcher == "local" else Cluster(plan)
    with locked(plan.folder), _stop_on_signals(), closing(launcher), progress("Study", 1000) as update:
        study = Study(plan, launcher, update)
        study.confirm(study.tune())
    return len(study.failed)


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
        self.plan, self.launcher, self.update, self.record = plan, launcher, update, plan.record()
        self.failed: set[Path] = set()
        warned.clear()
        self.finished = Counter[str]()  # each arm's runs that this process has made
        self.expected = Counter({arm.name: plan.run_count(arm) for arm in plan.spec.arms})  # and has yet to launch
        self.cost = {arm.name: max(plan.run_flops(arm), 1) for arm in plan.spec.arms}
        claim_report(plan.folder, "study.dir")
        if earlier := StudyRecord.read(plan.folder):
            same_runs = any(run.variant in self.record.arms and plan.includes(run) for run in earlier.runs)
            self.record.changed_late = home.changed_late(plan.folder, earlier, self.record) if same_runs else []
            if not (home.extends(earlier, self.record) and all(map(plan.includes, earlier.runs))):
                home.keep_earlier(plan.folder, earlier)

    def tune(self) -> dict[str, float]:
        """Each arm's LR. On a ladder the rungs take turns, since each starts from the best of the one below."""
        plan, lrs = self.plan, dict[str, float]()
        for _, arms in itertools.groupby(plan.spec.arms, lambda arm: len(plan.below(arm))):
            grids = {}
            for arm in arms:
                if not (below := plan.below(arm)) or below[-1].name in lrs:
                    grids[arm.name] = plan.lrs(arm, lrs[below[-1].name] if below else None)
            lrs |= {name: grid[0] for name, grid in grids.items() if len(grid) == 1}
            lrs |= self._search({name: grid for name, grid in grids.items() if len(grid) > 1})
        return lrs

    def _search(self, grids: dict[str, list[float]]) -> dict[str, float]:
        """The best on validation loss. An arm with a failed run gets none, rather than a lesser search."""
        arms = [arm for arm in self.plan.spec.arms if arm.name in grids]
        losses: dict[str, dict[float, float]] = {name: {} for name in grids}
        for _ in range(self.plan.study.extend + 1):
            wave = [self.plan.job(arm, lr, 0) for arm in arms for lr in grids.get(arm.name, [])]
            self.run(wave)
            for job in wave:
                if job.folder.path in self.failed:
                    losses.pop(job.arm, None)
                elif job.arm in losses and (result := job.folder.result):
                    losses[job.arm][job.config.optim.lr] = math.inf if result.val_loss is None else result.val_loss
            grids = {name: [lr] for name, tried in losses.items() if (lr := next_lr(tried))}
        return {name: best_lr(tried) for name, tried in losses.items()}

    def confirm(self, lrs: dict[str, float]) -> None:
        """Look by look. What goes on follows from the runs alone, so a study that was killed ends the same."""
        plan, arms = self.plan, [arm for arm in self.plan.spec.arms if arm.name in lrs]
        for done, count in itertools.pairwise([0, *plan.looks]):
            self.run([plan.job(arm, lrs[arm.name], n) for n in range(done + 1, count + 1) for arm in arms])
            if count < plan.looks[-1] and arms:
                going = self._undecided() & {arm.name for arm in arms}
                arms = [arm for arm in arms if arm.name in going]

    def _undecided(self) -> set[str]:
        """With their baselines. An arm that fails, or always diverges, would gain nothing by more seeds."""
        study, going = Comparison(self.record, self.plan.folder), set()
        for arm in study.arms:
            base = study.baselines[arm.cell]
            sound = all(trial.ended for trial in arm.trials + base.trials) and arm.finished and base.finished
            if sound and arm.difference.verdict in ("inconclusive", "no verdict"):
                going |= {arm.name, base.name}
        return going

    def run(self, jobs: list[Job]) -> None:
        for job in jobs:
            run_dir = job.folder.path.relative_to(self.plan.folder.absolute()).as_posix()
            self.record.runs.append(Placed(job.arm, job.stage, job.config.seed, job.config.optim.lr, run_dir))
        self.record.write(self.plan.folder)
        self.expected -= Counter(job.arm for job in jobs)
        # Twin arms share their runs. One that was refused says so again.
        todo = {job.folder.path: job for job in jobs if not job.folder.ended or job.folder.status == "refused"}
        planned = self.finished + Counter(job.arm for job in todo.values()) + self.expected
        for outcomes, running in self.launcher.run(list(todo.values())):
            for job, (error, warnings) in outcomes:
                for warning in set(warnings) - set(warned):
                    warn(warning)
                self.finished[job.arm] += 1
                if error or (result := job.folder.result) is None:
                    self.failed.add(job.folder.path)
                    say(f"{job} failed: {error}", "red")
                else:
                    say(f"{job}: {'diverged' if result.val_loss is None else f'validation loss {result.val_loss:.4f}'}")
            self._show_progress(planned, running)

    def _show_progress(self, planned: Counter[str], running: list[Job]) -> None:
        """By FLOPs, since a ladder's top rung has few of its runs and most of its time."""
        done = sum(self.cost[arm] for arm in self.finished.elements())
        begun = sum(self.cost[job.arm] * _fraction_done(job) for job in running)
        total = sum(self.cost[arm] for arm in planned.elements())
        self.update(round(1000 * (done + begun) / total), f"{self.finished.total()}/{planned.total()} runs")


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
