"""Runs another trainer's process, and finds the result in what it prints."""

import math
import os
import re
import select
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from mini_transformer.errors import InputError, Interrupted, on_stop_signal
from mini_transformer.storage.files import writing

STARTED_BY = "MINI_TRANSFORMER_STARTED_BY"  # in a trainer's environment, by which it is found if it is orphaned
TERMINAL_SIZE = (50, 1000)  # so wide that nothing wraps a result onto the next line
SECONDS_TO_END, QUIET_SECONDS = 10, 0.2
NOT_FINITE = r"[-+]?(?:nan|inf(?:inity)?)\b"
NUMBER = re.compile(rf"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:e[-+]?\d+)?|{NOT_FINITE}", re.IGNORECASE)
COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
LOWER_IS_BETTER = {"loss", "losses", "nll", "perplexity", "bits", "error", "errors"}


def run_logged(words: list[str], cwd: str, log: Path) -> int:
    """Returns the exit status. The command writes to a terminal, since programs hold back what they write to a file."""

    def stop(signum: int) -> None:
        raise Interrupted(signum)

    environment = os.environ | {STARTED_BY: str(os.getpid()), "PWD": os.path.abspath(cwd)}
    environment |= {"PYTHONUNBUFFERED": "1", "NO_COLOR": "1", "TERM": "dumb", "PAGER": "cat"}
    ours, theirs = _open_terminal()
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


def _open_terminal() -> tuple[int, int]:
    try:
        import termios
        import tty
    except ImportError:
        raise InputError("study.command needs a Unix terminal, which Windows lacks. Run the study in WSL.") from None
    ours, theirs = os.openpty()
    tty.setraw(theirs)
    termios.tcsetwinsize(theirs, TERMINAL_SIZE)
    return ours, theirs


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


class Found(NamedTuple):
    value: float
    matches: int
    step: str | None = None  # of the last match, if the pattern has a group of that name


def compile_regex(text: str, key: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.MULTILINE)
    except (re.error, RecursionError, OverflowError) as error:
        raise InputError(f"{key} '{text}' is not a regular expression: {error}.") from None


def compile_pattern(text: str, key: str) -> re.Pattern[str]:
    pattern = compile_regex(text, key)
    if len(_result_groups(pattern)) > 1 and "value" not in pattern.groupindex:
        raise InputError(f"{key} '{text}' has {pattern.groups} groups. Name the one with the result: (?P<value>...).")
    return pattern


def is_maximised(name: str, given: bool | None, how_to_say: str) -> bool:
    """Lower is better only for a name that says so. Any other must be given its direction."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    if given is None and LOWER_IS_BETTER.isdisjoint(words):
        raise InputError(
            f"Nothing says whether a higher or a lower {name or 'result'} is better. Say which: {how_to_say}."
        )
    return bool(given)


def result_name(pattern: str) -> str:
    """The last words before a pattern's result, which are `acc` in `loss \\S+ acc (\\S+)`."""
    group = re.search(r"\(\?P<value>", pattern) or re.search(r"(?<!\\)\((?!\?)", pattern)
    before = re.sub(r"\\[sb]", " ", pattern[: group.start()] if group else pattern)
    between_values = re.split(r"\\[SdwW]|(?<!\\)\[.*?]|\.[*+]", before)
    return next((part.strip("+*?: =") for part in reversed(between_values) if re.search("[A-Za-z]", part)), "")


def last_number(pattern: re.Pattern[str], output: str) -> Found:
    """Raises ValueError with the reason if there is none."""
    output = COLOUR.sub("", output)
    matches = _matches(pattern, output)
    last = _number_in(matches[-1]) if matches else None

    # A pattern for digits would pass over a later `nan`, and give the last loss before the run diverged.
    stand_in = re.sub(r"\d", "9", last[0]) if last else "9.9999"
    for mended in _with_stand_in(output, last, stand_in):
        later = _matches(pattern, mended)
        if later and (number := _number_in(later[-1])).start() > (last.start() if last else -1):
            value = math.nan if number[0] == stand_in else float(number[0])
            return Found(value, len(later), later[-1].groupdict().get("step"))
    if not last:
        raise ValueError(f"nothing matches '{pattern.pattern}'")
    return Found(float(last[0]), len(matches), matches[-1].groupdict().get("step"))


def _result_groups(pattern: re.Pattern[str]) -> list[int]:
    return [group for group in range(1, pattern.groups + 1) if group != pattern.groupindex.get("step")]


def _group(pattern: re.Pattern[str]) -> int:
    return pattern.groupindex.get("value", max(_result_groups(pattern), default=0))


def _matches(pattern: re.Pattern[str], output: str) -> list[re.Match[str]]:
    return [match for match in pattern.finditer(output) if match[_group(pattern)] is not None]


def _number_in(match: re.Match[str]) -> re.Match[str]:
    output, group = match.string, _group(match.re)
    start, end = match.span(group)
    if not group:  # the result is the last number in the match
        start = [start, *(number.start() for number in NUMBER.finditer(output, start, end))][-1]
    start += len(output[start:end]) - len(output[start:end].lstrip())
    number = NUMBER.match(output, start)  # whole, should the pattern stop short of its exponent
    if not number or (group and re.search(r"\w", output[number.end() : end])):
        raise ValueError(f"the last match, '{output[start:end][:40]}', is not a number")
    return number


def _with_stand_in(output: str, last: re.Match[str] | None, stand_in: str) -> Iterator[str]:
    """Puts digits for each NaN and inf after the last result, padded first as it is, then as that result was."""
    head, rest = (output[: last.end()], output[last.end() :]) if last else ("", output)
    before = output[: last.start()] if last else ""
    word = rf"(?<![^\W\d])(?i:{NOT_FINITE})"
    if re.search(word, rest):
        yield head + re.sub(word, stand_in, rest)
        yield head + re.sub(rf"(?<! ) *{word}", before[len(before.rstrip(" ")) :] + stand_in, rest)
