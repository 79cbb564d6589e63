"""Carries a study's design out. A run is found again by its folder, so repeating a study only fills the gaps."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from mini_transformer.analysis.search import PlannedRun, cliffs
from mini_transformer.console import progress, say, warn, warned
from mini_transformer.errors import Interrupted
from mini_transformer.signals import on_stop_signal
from mini_transformer.storage.files import locked
from mini_transformer.storage.records import StudyRun
from mini_transformer.storage.reports import claim_report
from mini_transformer.study.cluster import Cluster
from mini_transformer.study.index import Index
from mini_transformer.study.job import Job
from mini_transformer.study.plan import Plan
from mini_transformer.study.study_file import write_study_file
from mini_transformer.study.workers import Ended, Workers

SILENT_SECONDS = 60


@contextmanager
def launcher_for(plan: Plan) -> Iterator[Workers | Cluster]:
    """A stop signal ends its runs, once they have saved."""
    stopping: list[int] = []

    def stop(signum: int) -> None:
        stopping.append(signum)
        if len(stopping) == 1:
            say("Stopping the runs. Repeat the command to go on. A second Ctrl-C does not wait for them to save.")
        raise Interrupted(signum)

    launcher = Workers(plan.share) if plan.study.launcher == "local" else Cluster(plan.study, plan.folder)
    with on_stop_signal(stop), closing(launcher):
        yield launcher


def conduct(plan: Plan) -> int:
    """Returns how many runs failed for a reason other than divergence."""
    with locked(plan.folder), launcher_for(plan) as launcher, progress("Study", 1000) as update:
        claim_report(plan.folder, "study.dir")
        index = Index(plan)
        write_study_file(plan)
        warned.clear()
        conductor = Conductor(plan, launcher, update)
        has_other_results = conductor.score_again(index.inherited)
        if has_other_results or not index.is_finished:
            while runs := plan.design.next_runs(conductor.results):
                jobs = [plan.job(run) for run in runs]
                conductor.folders |= {job.run: job.folder.path for job in jobs}
                index.write(conductor.folders)
                conductor.carry_out(jobs)
    over_cliffs = cliffs(conductor.results)
    for run in sorted(over_cliffs):
        say(f"{run.arm} fails only above the LRs that worked, so its run at {run.lr:g} counts as diverged.")
    return len(conductor.failed - {conductor.folders.get(run) for run in over_cliffs})


class Conductor:
    def __init__(self, plan: Plan, launcher: Workers | Cluster, update: Callable[[int, str], None]) -> None:
        self.plan, self.launcher, self.update = plan, launcher, update
        self.folders: dict[PlannedRun, Path] = {}
        self.results: dict[PlannedRun, float] = {}
        self.failed: set[Path] = set()
        self.first_with_error: dict[tuple[str, str], Job] = {}  # by the error's first and last lines
        self.has_forecast = False
        self.began: dict[PlannedRun, float] = {}
        self.named_as_silent: set[str] = set()
        self.made = Counter[str]()  # each arm's runs that this process has ended
        self.not_yet_asked = Counter({arm.name: plan.design.least_runs(arm) for arm in plan.design.arms})
        self.cost = {arm.name: plan.tasks[arm].cost for arm in plan.arms}
        self.attempted: set[PlannedRun] = set()

    def score_again(self, stored: list[StudyRun]) -> bool:
        """Whether the metric of any of these runs has changed."""
        plan = self.plan
        if not plan.facts.get("scores"):
            return False
        jobs = [plan.job(PlannedRun(run.variant, run.stage, run.lr, run.seed, run.tuned)) for run in stored]
        before = [job.folder.scores.get(plan.metric) for job in jobs]
        self.carry_out(jobs)
        self.results.clear()
        return before != [job.folder.scores.get(plan.metric) for job in jobs]

    def carry_out(self, jobs: list[Job]) -> None:
        """Gives each job's run a result."""
        self.not_yet_asked -= Counter(job.run.arm for job in jobs if job.run not in self.attempted)
        todo = {}  # by folder, since two arms may resolve to the same run
        for job in jobs:
            if job.run in self.attempted or job.task.is_done(job.folder):
                self._take_result(job)
            else:
                todo[job.folder.path] = job
        self.attempted |= {job.run for job in jobs}
        planned = self.made + Counter(job.run.arm for job in todo.values()) + self.not_yet_asked
        for outcomes, running in self.launcher.run(list(todo.values())):
            for job, ended in outcomes:
                self._announce(job, ended)
                for sharing in jobs:
                    if sharing.folder.path == job.folder.path:
                        self._take_result(sharing)
                self._forecast()
            self._show_progress(planned, running)
            self._name_silent(running)

    def _take_result(self, job: Job) -> None:
        self.results[job.run] = self.plan.result(job.run, job.folder)

    def _announce(self, job: Job, ended: Ended) -> None:
        for warning in set(ended.warnings) - set(warned):
            warn(warning)
        self.made[job.run.arm] += 1
        if ended.error or not job.folder.ended:
            self.failed.add(job.folder.path)
            job.folder.record_failure(str(ended.error))
            lines = str(ended.error).strip().splitlines()
            first = self.first_with_error.setdefault((lines[0], lines[-1]), job)
            say(f"{job} failed: {ended.error}" if first is job else f"{job} failed, as {first} did.", "red")
        else:
            say(f"{job}: {job.task.outcome(job.folder)}")

    def _name_silent(self, running: list[Job]) -> None:
        """Once for each arm. A job in a cluster's queue is silent for good reason."""
        for job in running:
            began = self.began.setdefault(job.run, time.monotonic())
            if time.monotonic() - began < SILENT_SECONDS or job.run.arm in self.named_as_silent:
                continue
            is_queued = self.plan.study.launcher == "slurm" and not job.folder.is_claimed
            if not is_queued and job.seconds_since_output() >= SILENT_SECONDS:
                self.named_as_silent.add(job.run.arm)
                say(f"{job} has written nothing for {SILENT_SECONDS} s. If it has hung, stop with Ctrl-C.", "yellow")

    def _forecast(self) -> None:
        design = self.plan.design
        if not self.has_forecast and (gap := design.smallest_gap(self.results)):
            self.has_forecast = True
            say(f"At the noise seen so far, {design.looks[-1]} seeds can find a gap of {gap:.2g}, four times in five.")

    def _show_progress(self, planned: Counter[str], running: list[Job]) -> None:
        """By FLOPs, since a ladder's top rung has few of its runs and most of its time."""
        done = sum(self.cost[arm] for arm in self.made.elements())
        begun = sum(self.cost[job.run.arm] * job.task.fraction_done(job.folder) for job in running)
        share = (done + begun) / sum(self.cost[arm] for arm in planned.elements())
        self.update(round(1000 * share), f"{self.made.total()}/{planned.total()} runs, {share:.0%}")
