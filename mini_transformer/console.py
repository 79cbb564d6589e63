"""What the user sees. Markup is off, so a name or a path is printed as it is."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column, Table

from mini_transformer.errors import Note

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
warned: list[str] = []  # so that a study's worker can pass its warnings on
LINE_SECONDS = 10  # between progress lines when the output is not a terminal


def say(text: str, style: str | None = None) -> None:
    console.print(text, style=style)


def warn(text: str | Note) -> None:
    warned.append(str(text))
    say(f"Warning: {text}", "yellow")


def show_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    columns = (Column(name, justify="right" if i else "left", overflow="fold") for i, name in enumerate(header))
    table = Table(*columns, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*row)
    page = console if console.is_terminal else Console(markup=False, emoji=False, width=200, quiet=console.quiet)
    page.print(table)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


@contextmanager
def progress(label: str, total: int | None, start: int = 0) -> Iterator[Callable[[int, str], None]]:
    """Yields `update(done, detail)`, which moves a bar on a terminal and elsewhere prints a line when there is news."""
    columns = TextColumn(label, markup=False), BarColumn(24), TextColumn("{task.description}", markup=False)
    began = printed_at = time.monotonic()
    printed = ""
    with Progress(
        *columns, console=console, transient=True, refresh_per_second=4, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=total, completed=start)

        def update(done: int, detail: str) -> None:
            nonlocal printed, printed_at
            now, time_left = time.monotonic(), ""
            if total and done > start:
                time_left = f"  {duration((now - began) * max(total - done, 0) / (done - start))} left"
            bar.update(task, completed=done, description=detail + time_left)
            if not console.is_terminal and now - printed_at >= LINE_SECONDS and detail != printed:
                printed, printed_at = detail, now
                say(f"{label} {detail}{time_left}")

        yield update


def refuse(error: Exception) -> None:
    if not console.quiet:  # under torchrun, the first process speaks for all
        print(f"Error: {error}", file=sys.stderr)
