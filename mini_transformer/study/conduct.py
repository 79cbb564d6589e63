"""Carries a study's design out. A run is found again by its folder, so repeating a study only fills the gaps."""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from mini_transformer.analysis.design import Run
from mini_transformer.analysis.outcomes import loss_for_design
from mini_transformer.console import progress, say, warn, warned
from mini_transformer.errors import Interrupted
from mini_transformer.signals import on_stop_signal
from mini_transformer.storage.files import locked
from mini_transformer.storage.reports import claim_report
from mini_transformer.study.cluster import Cluster
from mini_transformer.study.history import Index
from mini_transformer.study.plan import Job, Plan
from mini_transformer.study.workers import Ended, Workers


def conduct(plan: Plan) -> int:
    """Returns how many runs failed for a reason other than divergence."""
    stopping: list[int] = []

    def stop(signum: int) -> None:
        stopping.append(signum)
        if len(stopping) == 1:
            say("Stopping the runs. Repeat the command to go on. A second Ctrl-C does not wait for them to save.")
        raise Interrupted(signum)

    launcher = Workers(plan.share) if plan.study.launcher == "local" else Cluster(plan.study, plan.folder)
    with locked(plan.folder), on_stop_signal(stop), closing(launcher), progress("Study", 1000) as update:
        claim_report(plan.folder, "study.dir")
        index = Index(plan)
        if index.is_finished:
            return 0
        warned.clear()
        conductor = Conductor(plan, launcher, update)
        while runs := plan.design.next_runs(conductor.results):
            jobs = [plan.job(run) for run in runs]
            conductor.folders |= {job.run: job.folder.path for job in jobs}
            index.write(conductor.folders)
            conductor.carry_out(jobs)
    return len(conductor.failed)


class Conductor:
    def __init__(self, plan: Plan, launcher: Workers | Cluster, update: Callable[[int, str], None]) -> None:
        self.plan, self.launcher, self.update = plan, launcher, update
        self.folders: dict[Run, Path] = {}
        self.results: dict[Run, float] = {}
        self.failed: set[Path] = set()
        self.has_forecast = False
        self.made = Counter[str]()  # each arm's runs that this process has ended
        self.not_yet_asked = Counter({arm.name: plan.design.least_runs(arm) for arm in plan.design.arms})
        self.cost = {arm.name: max(arm.run_flops, 1) for arm in plan.arms}

    def carry_out(self, jobs: list[Job]) -> None:
        """Gives each job's run a result."""
        self.not_yet_asked -= Counter(job.run.arm for job in jobs)
        todo = {}  # by folder, since two arms may resolve to the same run
        for job in jobs:
            if job.folder.status in ("finished", "diverged"):
                self._take_result(job)
            else:  # a run that was refused says so again
                todo[job.folder.path] = job
        planned = self.made + Counter(job.run.arm for job in todo.values()) + self.not_yet_asked
        for outcomes, running in self.launcher.run(list(todo.values())):
            for job, ended in outcomes:
                self._announce(job, ended)
                for sharing in jobs:
                    if sharing.folder.path == job.folder.path:
                        self._take_result(sharing)
                self._forecast()
            self._show_progress(planned, running)

    def _take_result(self, job: Job) -> None:
        self.results[job.run] = loss_for_design(job.folder.result, job.run.stage, self.plan.split)

    def _announce(self, job: Job, ended: Ended) -> None:
        for warning in set(ended.warnings) - set(warned):
            warn(warning)
        self.made[job.run.arm] += 1
        result = job.folder.result
        if ended.error or result is None:
            self.failed.add(job.folder.path)
            job.folder.record_failure(str(ended.error))
            say(f"{job} failed: {ended.error}", "red")
        elif result.val_loss is None:
            say(f"{job}: diverged")
        else:
            say(f"{job}: validation loss {result.val_loss:.4f}")

    def _forecast(self) -> None:
        design = self.plan.design
        if not self.has_forecast and (gap := design.smallest_gap(self.results)):
            self.has_forecast = True
            say(f"At the noise seen so far, {design.looks[-1]} seeds can find a gap of {gap:.2g}, four times in five.")

    def _show_progress(self, planned: Counter[str], running: list[Job]) -> None:
        """By FLOPs, since a ladder's top rung has few of its runs and most of its time."""
        done = sum(self.cost[arm] for arm in self.made.elements())
        begun = sum(self.cost[job.run.arm] * _fraction_done(job) for job in running)
        share = (done + begun) / sum(self.cost[arm] for arm in planned.elements())
        self.update(round(1000 * share), f"{self.made.total()}/{planned.total()} runs, {share:.0%}")


def _fraction_done(job: Job) -> float:
    """From the last row of the run's log, which works for a run on another machine too."""
    try:
        with (job.folder.path / "metrics.jsonl").open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 1024, 0))
            return int(file.read().rpartition(b'{"step": ')[2].partition(b",")[0]) / job.config.train.steps
    except (OSError, ValueError):
        return 0.0
