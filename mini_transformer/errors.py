"""Errors that the user can put right, notes that the user should read, and the signals that stop the work."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches

BAD_INPUT, DIVERGED = 2, 3  # exit statuses
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]


class InputError(ValueError):
    """Something the user can put right. The message names the cause and the remedy."""


class Crashed(InputError):
    """A user's code, or another trainer, ended a run with an error."""


class VariantError(InputError):
    """The fault is in a variant's own code."""


class InitNotChosen(VariantError):
    """The variant's initial values are part of its design, and ffn.init does not say what to do with them."""


class VariantCrashed(VariantError, Crashed):
    """The variant was built, and raised an error as it ran."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the work, and what could be saved has been."""

    def __init__(self, signum: int) -> None:
        super().__init__(signum)
        self.signum = signum


@dataclass(frozen=True)
class Note:
    """A warning, or a reason for withholding a verdict. Logic reads `code`, and a paper's table shows `fact`."""

    code: str
    fact: str
    advice: str = ""

    def __str__(self) -> str:
        return f"{self.fact} {self.advice}".strip()


def unknown(what: str, name: object, choices: Iterable[str]) -> InputError:
    """The error for a name that is not among the choices."""
    choices = list(choices)
    near = get_close_matches(str(name), choices, n=1)
    hint = f" Did you mean '{near[0]}'?" if near else ""
    listing = f" Choose from: {', '.join(choices)}." if len(choices) <= 30 else ""
    return InputError(f"Unknown {what} '{name}'.{hint}{listing}")


def first_line(error: BaseException) -> str:
    """What a library's error says, short enough to quote in one of ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")


def out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in ("out of memory", "allocate memory"))


def machine_failed(error: BaseException | None) -> bool:
    """Whether the memory, the disk or a kill caused an error, which then says nothing about a run's settings."""
    if error is None:
        return False
    # As a shell, another process or a library reports them.
    signs = "No space left", "quota exceeded", "MemoryError", "Out of memory", "Killed", "SIGKILL"
    is_cause = isinstance(error, OSError) or out_of_memory(error) or any(sign in str(error) for sign in signs)
    return is_cause or machine_failed(error.__context__)


@contextmanager
def on_stop_signal(handle: Callable[[int], None]) -> Iterator[None]:
    """Calls `handle` with the signal's number. Only the main thread can receive one."""
    before = {}
    if threading.current_thread() is threading.main_thread():
        before = {number: signal.signal(number, lambda signum, _: handle(signum)) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
