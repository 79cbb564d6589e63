"""Runs a study's jobs side by side on this machine. A worker takes one after another while they have the same code."""

import gc
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from types import ModuleType
from typing import Any, ClassVar, NamedTuple, Protocol

from mini_transformer.console import console, warned
from mini_transformer.errors import Crashed, InputError, first_line, machine_failed
from mini_transformer.stats.search import PlannedRun
from mini_transformer.storage.folder import RunFolder
from mini_transformer.storage.reuse import WantedRun
from mini_transformer.study.output import end_descendants

SECONDS_TO_SAVE = 20


class Task(WantedRun, Protocol):
    """What an arm does: `Training` with the built-in trainer, or another trainer's `Command`."""

    resumes: ClassVar[bool]  # whether a run that is stopped resumes from where it was

    @property
    def cost(self) -> int:
        """The cost of one run, in any unit."""

    @property
    def process_key(self) -> object:
        """Two runs may share a process only if this is equal."""

    @property
    def arm_key(self) -> str:
        """Its key without the LR and the seed."""

    def for_run(self, run: PlannedRun) -> "Task":
        """Returns the task with that LR and seed. The methods below are for such a task."""

    def is_done(self, folder: RunFolder) -> bool: ...

    def run(self, folder: RunFolder, threads: int | None, gpu: int | None) -> None:
        """Raises an error if the run fails."""

    def fraction_done(self, folder: RunFolder) -> float: ...

    def outcome(self, folder: RunFolder) -> str:
        """The result in words, once the run has ended."""


@dataclass(frozen=True)
class Job:
    run: PlannedRun
    task: Task
    folder: RunFolder

    def seconds_since_output(self) -> float:
        """The seconds since anything was written to its folder."""
        with suppress(OSError, ValueError):
            return time.time() - max(path.stat().st_mtime for path in self.folder.path.iterdir())
        return math.inf

    def __str__(self) -> str:
        run = self.run
        settings = run.tuned, run.lr and f"lr {run.lr:g}", run.gain != 1 and f"gain {run.gain:g}"
        details = filter(None, [run.stage, *settings, f"seed {run.seed}"])
        return f"{run.arm} ({', '.join(map(str, details))})"


class Share(NamedTuple):
    """How the runs share this machine."""

    workers: int = 1
    threads: int = 1  # for each run. It decides the rounding, so all runs get the same.
    gpus: int = 0  # that the workers are spread over
    preload: tuple[str, ...] = ()  # modules to import once, for all workers


class Ended(NamedTuple):
    error: str | None = None  # if the run failed
    warnings: tuple[str, ...] = ()
    raised: bool = False  # whether the error was the run's own


# Each second or so: the runs that have ended, and those that are running.
Progress = Iterator[tuple[list[tuple[Job, Ended]], list[Job]]]


def run_job(job: Job, threads: int | None = None, gpu: int | None = None) -> Ended:
    failure, raised = None, False
    warned.clear()
    try:
        job.task.run(job.folder, threads, gpu)
    except InputError as error:
        failure, raised = str(error), isinstance(error, Crashed) and not machine_failed(error)
    except Exception as error:
        failure = f"{type(error).__name__}: {first_line(error)}\n{traceback.format_exc(limit=-3)}"
        raised = not machine_failed(error)
    return Ended(failure, tuple(warned), raised)


def _serve(pipe: Connection, lifeline: Connection, threads: int, gpu: int | None, environment: dict[str, str]) -> None:
    def stop_when_cut() -> None:
        """The study has closed its end, or has died. On Windows a signal from outside could not be handled."""
        with suppress(EOFError, OSError):
            lifeline.recv()
        if sys.platform == "win32":
            signal.raise_signal(signal.SIGTERM)
        else:
            os.kill(os.getpid(), signal.SIGTERM)  # which also ends a wait in the main thread

    threading.Thread(target=stop_when_cut, daemon=True).start()
    gc.freeze()  # or each full collection would walk all of torch
    os.environ.clear()  # the fork server's is that of the first study
    os.environ.update(environment)
    os.dup2(2, 1)  # what a variant prints must not enter the output of --json
    console.quiet = True
    try:
        while job := pipe.recv():
            pipe.send(run_job(job, threads, gpu))
    except (KeyboardInterrupt, EOFError, ConnectionError):
        pass


class Workers:
    def __init__(self, share: Share) -> None:
        self.share = share
        self.slots: dict[int, tuple[Any, Connection]] = {}  # each a process, and the pipe to it
        self.lifeline, self.held = multiprocessing.Pipe(duplex=False)  # the workers' end, and ours
        self.keys: dict[int, object] = {}  # the `process_key` of the runs that each has taken

    def _pipe(self, slot: int, key: object) -> Connection:
        if self.keys.setdefault(slot, key) != key:
            self.keys[slot], (process, pipe) = key, self.slots.pop(slot)
            pipe.close()
            process.kill()
            process.join()
        if slot not in self.slots or not self.slots[slot][0].is_alive():
            context: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
            context.set_forkserver_preload(list(self.share.preload))
            ours, theirs = context.Pipe()
            gpu = slot % self.share.gpus if self.share.gpus else None
            process = context.Process(
                target=_serve, args=(theirs, self.lifeline, self.share.threads, gpu, dict(os.environ))
            )
            # A worker needs nothing of the caller's script, which multiprocessing would run again in it.
            main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
            try:
                process.start()
            finally:
                sys.modules["__main__"] = main
            theirs.close()
            self.slots[slot] = process, ours
        return self.slots[slot][1]

    def run(self, jobs: list[Job]) -> Progress:
        queue, busy = list(jobs), dict[int, Job]()
        while queue or busy:
            for slot in range(self.share.workers):
                if queue and slot not in busy:
                    same_code = (i for i, job in enumerate(queue) if job.task.process_key == self.keys.get(slot))
                    job = busy[slot] = queue.pop(next(same_code, 0))
                    self._pipe(slot, job.task.process_key).send(job)
            ready = wait([self.slots[slot][1] for slot in busy], timeout=1)
            ended = [slot for slot in busy if self.slots[slot][1] in ready]
            yield [(busy.pop(slot), self._answer(slot)) for slot in ended], list(busy.values())

    def _answer(self, slot: int) -> Ended:
        process, pipe = self.slots[slot]
        try:
            return pipe.recv()
        except (EOFError, ConnectionError):
            process.join()
            end_descendants(process.pid)
            return Ended(f"its process ended with status {process.exitcode}. If memory ran out, lower study.workers.")

    def close(self) -> None:
        """A worker that is training saves first, unless that takes too long or another signal comes."""
        processes = [process for process, _ in self.slots.values()]
        try:
            for pipe in self.held, self.lifeline, *(pipe for _, pipe in self.slots.values()):
                pipe.close()
            deadline = time.monotonic() + SECONDS_TO_SAVE
            for process in processes:
                process.join(max(deadline - time.monotonic(), 0))
        finally:
            for process in filter(lambda process: process.is_alive(), processes):
                end_descendants(process.pid)
                process.kill()
                process.join()
