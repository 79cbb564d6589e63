"""Runs side by side on this machine. A worker process takes one run after another, while they have the same code."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from types import ModuleType
from typing import Any, NamedTuple

from mini_transformer.console import console, warned
from mini_transformer.errors import InputError, first_line
from mini_transformer.study.job import Job
from mini_transformer.study.processes import end_descendants


class Share(NamedTuple):
    """How the runs share this machine."""

    workers: int = 1
    threads: int = 1  # for each run. It decides the rounding, so all runs get the same.
    gpus: int = 0  # that the workers are spread over
    preload: tuple[str, ...] = ()  # modules to import once, for all workers


class Ended(NamedTuple):
    error: str | None = None  # if the run failed
    warnings: tuple[str, ...] = ()


# Each second or so: the runs that have ended, and those that are running.
Progress = Iterator[tuple[list[tuple[Job, Ended]], list[Job]]]
SECONDS_TO_SAVE = 20


def run_job(job: Job, threads: int | None = None, gpu: int | None = None) -> Ended:
    failure = None
    warned.clear()
    try:
        job.task.run(job.folder, threads, gpu)
    except InputError as error:
        failure = str(error)
    except Exception as error:
        failure = f"{type(error).__name__}: {first_line(error)}\n{traceback.format_exc(limit=-3)}"
    return Ended(failure, tuple(warned))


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
