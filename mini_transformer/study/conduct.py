"""Carries a study's design out. A run is found again by its folder, so repeating a study only fills the gaps."""

import os
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from mini_transformer.config.compose import is_file, kept_from_file, presets, read_experiment
from mini_transformer.config.schema import GROUPS, Settings, digest
from mini_transformer.config.values import COMMAND_KEYS
from mini_transformer.console import console, progress, say, warn, warned
from mini_transformer.errors import InputError, Interrupted, on_stop_signal
from mini_transformer.stats.design import Course
from mini_transformer.stats.search import PlannedRun, cliffs, has_ended
from mini_transformer.storage.code import Code
from mini_transformer.storage.files import locked, write_atomic, write_files, write_record
from mini_transformer.storage.folder import RunFolder
from mini_transformer.study.cluster import Cluster
from mini_transformer.study.ledger import Ledger
from mini_transformer.study.plan import Plan
from mini_transformer.study.records import StudyRecord, StudyRun, claim_report
from mini_transformer.study.spec import StudyConfig, StudySpec
from mini_transformer.study.store import COPIES, HEADER, STUDY_FILE, Stored, has_study_file, sealed
from mini_transformer.study.workers import Ended, Job, Workers

SILENT_SECONDS = 60
OF_THIS_MACHINE = ("budget", "dir", "workers", "launcher", "slurm", "dry_run", "report")


@contextmanager
def launcher_for(plan: Plan) -> Iterator[Workers | Cluster]:
    """A stop signal ends its runs, once they have saved."""
    stopping: list[int] = []

    def stop(signum: int) -> None:
        stopping.append(signum)
        if len(stopping) == 1:
            say("Stopping the runs. Repeat the command to resume. A second Ctrl-C does not wait for them to save.")
        raise Interrupted(signum)

    launcher = Workers(plan.share) if plan.study.launcher == "local" else Cluster(plan.study, plan.folder)
    with on_stop_signal(stop), closing(launcher):
        yield launcher


def conduct(plan: Plan, ledger: Ledger) -> int:
    """Makes runs until the design has none left. Returns how many failed for a reason other than divergence."""
    with locked(plan.folder), launcher_for(plan) as launcher, progress("Study", 1000) as update:
        claim_report(plan.folder, "study.dir")
        record, earlier = plan.record(), plan.store.earlier
        if earlier and _resumes(plan, record, earlier):
            record.runs = earlier.runs
        elif earlier:
            plan.store.move_earlier_aside()
        write_study_file(plan)
        warned.clear()
        conductor = Conductor(plan, launcher, update, partial(ledger.enter, record))
        while (course := conductor.follow()).next_runs:
            jobs = conductor.ask_for(course.next_runs)
            if len(conductor.folders) >= len(record.runs):  # or a stop would leave fewer runs listed than before
                _write_record(record, course, conductor.folders, plan.folder)
            conductor.run(jobs)
        _write_record(record, course, conductor.folders, plan.folder)
    over_cliffs = cliffs(conductor.results)
    for run in sorted(over_cliffs):
        say(f"{plan.job(run)} raises an error beyond the settings that work, so it counts as diverged.")
    return len(conductor.failed - {conductor.folders.get(run) for run in over_cliffs})


def _resumes(plan: Plan, record: StudyRecord, earlier: StudyRecord) -> bool:
    """Whether the study in the folder has this design, and this one asks for every run of it that has ended."""

    def design(record: StudyRecord) -> object:
        places = {arm: record.place(arm) for arm in record.arms}
        method = record.schedule, record.margin, record.replicate_from, record.metric, record.all_pairs
        return places, record.baseline, method

    if design(record) != design(earlier):
        return False
    wanted = {folder.path for folder in plan.stored_runs(plan.any_code).values() if folder}
    folders = (RunFolder(plan.folder.absolute() / run.run_dir) for run in earlier.runs)
    return all(folder.path in wanted for folder in folders if folder.ended)


def _write_record(record: StudyRecord, course: Course, folders: dict[PlannedRun, Path], study_folder: Path) -> None:
    record.runs = []
    for run, path in folders.items():
        stage = run.stage if run in course.standing or run in course.next_runs else "discarded"
        run_dir = path.relative_to(study_folder.absolute()).as_posix()
        record.runs.append(
            StudyRun(run.arm, stage, run.seed, run.lr, run_dir, run.tuned, run.gain, course.lucky.get(run))
        )
    record.write(study_folder)


class Conductor:
    def __init__(
        self,
        plan: Plan,
        launcher: Workers | Cluster,
        update: Callable[[int, str], None],
        enter_in_ledger: Callable[[PlannedRun, list[int]], None],
    ) -> None:
        self.plan, self.launcher, self.update, self.enter_in_ledger = plan, launcher, update, enter_in_ledger
        self.folders: dict[PlannedRun, Path] = {}
        self.results: dict[PlannedRun, float] = {}
        self.failed: set[Path] = set()
        self.first_with_error: dict[tuple[str, str], Job] = {}  # by the error's first and last lines
        self.has_forecast = False
        self.began: dict[PlannedRun, float] = {}
        self.named_as_silent: set[str] = set()
        self.made = Counter[str]()  # each arm's runs that this process has ended
        self.not_yet_asked = Counter({arm.name: plan.design.likely_runs(arm) for arm in plan.design.arms})
        self.baselines = {arm.name: arm.baseline for arm in plan.design.arms}
        self.cost = {arm.name: plan.tasks[arm].cost for arm in plan.arms}
        self.launched: set[Path] = set()
        self.checked_arms: set[str] = set()  # those whose trainer has given a stored result again
        self.course = Course([], {}, {})

    def follow(self) -> Course:
        """Follows the design as far as the results go, and tells of each search that has turned out to be wrong."""
        known, self.course = self.course.lucky, self.plan.design.follow(self.results)
        for run in sorted(self.course.lucky.keys() - known):
            say(f"The seeds of {run.arm} show that its tuning run at lr {run.lr:g} was lucky, so it is tuned again.")
        return self.course

    def ask_for(self, runs: list[PlannedRun]) -> list[Job]:
        """Gives each run its folder, which may hold it already."""
        jobs = [self.plan.job(run) for run in runs]
        self.folders |= {job.run: job.folder.path for job in jobs}
        self.not_yet_asked -= Counter(run.arm for run in runs)
        if self.plan.must_repeat_a_run:
            self._repeat_stored_runs(jobs)
        replications = [run for run in runs if run.stage == "replicate" and run.arm != self.baselines[run.arm]]
        for arm, run in {run.arm: run for run in replications}.items():
            self.enter_in_ledger(run, [other.seed for other in replications if other.arm == arm])
        return jobs

    def run(self, jobs: list[Job]) -> None:
        """Gives each job's run a result."""
        todo = {}  # by folder, since two arms may resolve to the same run
        stored = {job.run: self.plan.results(job.run, job.folder)[job.run] for job in jobs if job.run.stage == "tune"}
        known_cliffs = cliffs(self.results | stored)
        for job in jobs:
            if job.task.is_done(job.folder) or job.run in known_cliffs:
                self._take_result(job)
            else:
                todo[job.folder.path] = job
        self.launched |= todo.keys()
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

    def _repeat_stored_runs(self, jobs: list[Job]) -> None:
        """Repeats one stored run of each arm of another trainer, and stops unless it gives exactly its result."""
        stored = [job for job in jobs if job.folder.ended and job.folder.path not in self.launched]
        stored.sort(key=lambda job: job.folder.status == "finished")  # the last of an arm's is taken
        chosen = {job.run.arm: job for job in stored if job.run.arm not in self.checked_arms}
        if not chosen:
            return
        self.checked_arms |= chosen.keys()
        scratch = self.plan.store.runs / ".repeated"
        shutil.rmtree(scratch, ignore_errors=True)
        repeats = [replace(job, folder=RunFolder(scratch / str(i))) for i, job in enumerate(chosen.values())]
        for outcomes, _ in self.launcher.run(repeats):
            for job, ended in outcomes:
                if ended.error:
                    raise InputError(f"{job} was repeated to check its stored result, and failed: {ended.error}")
                was, now = (one.folder.result.val_loss for one in (chosen[job.run.arm], job))  # type: ignore[union-attr]
                if was != now:
                    raise InputError(
                        f"{job} gave {was} before, and gives {now} now. If the trainer has changed, start afresh "
                        "in a new study.dir. If it is only not deterministic, add reuse=any_code."
                    )
        shutil.rmtree(scratch)

    def _take_result(self, job: Job) -> None:
        self.results |= self.plan.results(job.run, job.folder)
        if job.run.stage == "confirm" and has_ended(self.results[job.run]):
            self.enter_in_ledger(job.run, [])

    def _announce(self, job: Job, ended: Ended) -> None:
        for warning in set(ended.warnings) - set(warned):
            warn(warning)
        self.made[job.run.arm] += 1
        if ended.error or not job.folder.ended:
            self.failed.add(job.folder.path)
            job.folder.record_failure(str(ended.error), ended.raised)
            lines = str(ended.error).strip().splitlines()
            first = self.first_with_error.setdefault((lines[0], lines[-1]), job)
            say(f"{job} failed: {ended.error}" if first is job else f"{job} failed, as {first} did.", "red")
        elif not console.is_terminal:  # which has the progress bar
            say(f"{job}: {job.task.outcome(job.folder)}")

    def _name_silent(self, running: list[Job]) -> None:
        """Warns once for each arm whose run has long been silent. A job that waits in a queue is left alone."""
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
        """Measures progress in FLOPs, since a ladder's top rung has few of its runs and most of its time."""
        done = sum(self.cost[arm] for arm in self.made.elements())
        begun = sum(self.cost[job.run.arm] * job.task.fraction_done(job.folder) for job in running)
        share = (done + begun) / sum(self.cost[arm] for arm in planned.elements())
        self.update(round(1000 * share), f"{self.made.total()} of about {planned.total()} runs, {share:.0%}")


def write_study_file(plan: Plan) -> None:
    """A study.yaml that the user wrote is left as it is."""
    path, record, spec = plan.folder / STUDY_FILE, plan.record(), plan.spec
    if path.exists() and not has_study_file(plan.folder):
        return
    stored = Stored(
        text=plan.texts,
        timed_steps=record.timed_steps,
        timing_errors=record.timing_errors,
        arms=record.arms,
        replicate_from=record.replicate_from or 0,
        presets=_copy_presets(spec.config_dir, plan.folder),
    )
    stored.modules = {module: _copy(code, plan.folder) for module, code in spec.modules.items()}
    stored.pickles = sorted({_copy(code, plan.folder) for code in plan.codes if not code.modules})

    defaults = asdict(StudyConfig())
    tree = {key: value for key, value in asdict(plan.study).items() if value not in (defaults[key], [])}
    tree = {key: value for key, value in tree.items() if key not in OF_THIS_MACHINE}
    tree |= {"name": plan.study.name, "overrides": _overrides(spec)}
    if not record.commands:
        tree = _with_absolute_paths(tree)
    tree["stored"] = {key: value for key, value in asdict(stored).items() if value}
    write_atomic(path, HEADER + yaml.safe_dump(tree, sort_keys=False, allow_unicode=True))
    sealed(path, stored).mark_as_own()


def _overrides(spec: StudySpec) -> Settings:
    settings = {key: value for key, value in spec.settings.items() if key not in COMMAND_KEYS}
    if is_file(settings.get("experiment")):
        file = read_experiment(settings.pop("experiment"))
        settings = kept_from_file(file, settings, spec.config_dir) | settings
    return settings


def _with_absolute_paths(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _with_absolute_paths(inner, str(name)) for name, inner in value.items()}
    if isinstance(value, list):
        return [_with_absolute_paths(inner, key) for inner in value]
    names_a_file = key.endswith(("data.path", "val_path", "test_path", "init_from")) or key == "path"
    return os.path.abspath(os.path.expanduser(value)) if names_a_file and isinstance(value, str) else value


def _copy(code: Code, study_folder: Path) -> str:
    name = code.trust_hash[:12]
    code.write(study_folder / COPIES / name)
    write_record(study_folder / COPIES / name / "code.json", {"code": code.manifest})
    return name


def _copy_presets(config_dir: str | None, study_folder: Path) -> str | None:
    if not config_dir:
        return None
    paths = [path for group in (*GROUPS, "ffn") for path in presets(group, config_dir).values()]
    files = {f"{path.parent.name}/{path.name}": path.read_bytes() for path in paths if path.is_relative_to(config_dir)}
    name = f"presets-{digest({key: content.hex() for key, content in files.items()})[:12]}"
    write_files(study_folder / COPIES / name, files)
    return name if files else None
