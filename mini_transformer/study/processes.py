"""Another trainer's process: what it prints, in the order that it printed it, and its end."""

import os
import pty
import select
import subprocess
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from mini_transformer.errors import InputError, Interrupted
from mini_transformer.signals import on_stop_signal
from mini_transformer.storage.files import writing

STARTED_BY = "MINI_TRANSFORMER_STARTED_BY"  # in a trainer's environment, by which it is found if it is orphaned
TERMINAL_SIZE = (50, 1000)  # so wide that nothing wraps a result onto the next line
SECONDS_TO_END, QUIET_SECONDS = 10, 0.2


def run_logged(words: list[str], cwd: str, log: Path) -> int:
    """Returns the exit status. The command writes to a terminal, since programs hold back what they write to a file."""

    def stop(signum: int) -> None:
        raise Interrupted(signum)

    environment = os.environ | {STARTED_BY: str(os.getpid()), "PWD": os.path.abspath(cwd)}
    environment |= {"PYTHONUNBUFFERED": "1", "NO_COLOR": "1", "TERM": "dumb", "PAGER": "cat"}
    ours, theirs = pty.openpty()
    tty.setraw(theirs)
    termios.tcsetwinsize(theirs, TERMINAL_SIZE)
    try:
        with on_stop_signal(stop):
            try:
                streams = {"stdin": subprocess.DEVNULL, "stdout": theirs, "stderr": theirs}
                process = psutil.Popen(words, cwd=cwd or None, env=environment, **streams)
            except OSError as error:
                raise InputError(f"Cannot run {words[0]}: {error.strerror}.") from None
            finally:
                os.close(theirs)
            with writing(log), log.open("wb") as file:
                for output in _output(ours, process):
                    file.write(output)
                    file.flush()
            return int(process.wait())
    except BaseException:
        with on_stop_signal(lambda _: None):
            end_descendants(os.getpid(), SECONDS_TO_END)
        raise
    finally:
        os.close(ours)


def _output(terminal: int, process: psutil.Popen) -> Iterator[bytes]:
    """A process that the trainer leaves behind may keep the terminal open, and is not waited for."""
    deadline = float("inf")
    while time.monotonic() < deadline:
        if has_ended := process.poll() is not None:
            deadline = min(deadline, time.monotonic() + SECONDS_TO_END)
        if select.select([terminal], [], [], QUIET_SECONDS)[0]:
            try:
                output = os.read(terminal, 2**16)
            except OSError:  # how Linux says that no process has it open
                return
            if not output:
                return
            yield output
        elif has_ended:
            return


def end_descendants(pid: int, seconds_to_save: float = 0) -> None:
    """Ends all that a process has started, even if that process is gone."""
    family = {
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get(STARTED_BY) == str(pid)
    }
    with suppress(psutil.Error):
        family |= set(psutil.Process(pid).children(recursive=True))
    for end, seconds in (psutil.Process.terminate, seconds_to_save), (psutil.Process.kill, 0):
        for member in family:
            with suppress(psutil.Error):
                end(member)
        family = set(psutil.wait_procs(family, seconds)[1])
