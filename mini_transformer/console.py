"""What the user sees. Markup is off, so a name or a path is printed as it is, and no line ends inside one."""

import os
import re
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from mini_transformer.errors import Note

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
warned: list[str] = []  # so that a study's worker can pass its warnings on
is_brief = ContextVar("is_brief", default=False)
LINE_SECONDS = 10  # between progress lines when the output is not a terminal
GAP = "  "  # between two columns


def _width() -> int:
    """What goes into a pipe, as to `tee`, may still reach the terminal. Without one, there is room for any line."""
    return console.width if console.is_terminal or sys.stderr.isatty() else sys.maxsize


def _wrapped(text: str, width: int) -> str:
    """Breaks each line between words. Unlike textwrap, it counts a wide character as two."""
    lines = []
    for line in text.split("\n"):
        first, *words = [line] if cell_len(line) <= width else re.findall(r"\s*\S+", line) or [""]
        lines.append(first)
        for word in words:
            if cell_len(lines[-1] + word) <= width:
                lines[-1] += word
            else:
                lines.append(first.removesuffix(first.lstrip()) + word.lstrip())
    return "\n".join(lines)


def say(text: str, style: str | None = None) -> None:
    console.print(_wrapped(text, _width()), style=style)


def say_detail(text: str) -> None:
    """Says what would be a repetition inside `briefly`."""
    if not is_brief.get():
        say(text)


@contextmanager
def briefly() -> Iterator[None]:
    token = is_brief.set(True)
    try:
        yield
    finally:
        is_brief.reset(token)


def warn(text: str | Note) -> None:
    """Inside `briefly`, a warning is given only once."""
    if not (is_brief.get() and str(text) in warned):
        warned.append(str(text))
        say(f"Warning: {text}", "yellow")


def refuse(error: Exception) -> None:
    if not console.quiet:  # under torchrun, the first process speaks for all
        print(_wrapped(f"Error: {error}", _width()), file=sys.stderr)


def say_command(purpose: str, arguments: Sequence[str]) -> None:
    """Prints a command of this program that can be pasted into the shell, even if `make` left it off the PATH."""
    python = sys.executable.removeprefix(os.getcwd() + os.sep)
    program = ["mini-transformer"] if shutil.which("mini-transformer") else [python, "-m", "mini_transformer"]
    words = [shlex.quote(word) for word in (*program, *arguments)]
    if len(whole := f"{purpose}: {' '.join(words)}") <= _width():
        say(whole)
        return
    lines = [f"  {words[0]}"]
    for word in words[1:]:
        if len(f"{lines[-1]} {word} \\") <= _width():
            lines[-1] += f" {word}"
        else:
            lines.append(f"    {word}")
    say(f"{purpose}:")
    console.print(" \\\n".join(lines))


def show_table(header: Sequence[str], rows: Iterable[Sequence[str]], optional: Sequence[str] = ()) -> list[str]:
    """The `optional` columns are added in that order, as far as the width allows. Returns those that it does not.

    No cell is broken. If the other columns are too wide by themselves, the widest gets a line of its own in each row.
    """
    columns = {name: cells for name, *cells in zip(header, *rows) if any(cells)}
    widths = {name: max(map(cell_len, [*name.split(), *cells])) for name, cells in columns.items()}

    def fits(names: list[str]) -> bool:
        return sum(widths[name] + len(GAP) for name in names) - len(GAP) <= _width()

    shown, apart = [name for name in columns if name not in optional], []
    while not fits(shown):
        apart.append(widest := max(shown, key=widths.__getitem__))
        shown.remove(widest)
    for name in optional:
        if name in columns and fits([*shown, name]):
            shown.append(name)

    def print_line(cells: dict[str, str], style: str | None = None) -> None:
        spaces = {name: " " * (widths[name] - cell_len(cells[name])) for name in columns if name in shown}
        padded = (cells[name] + space if name == header[0] else space + cells[name] for name, space in spaces.items())
        console.print(GAP.join(padded).rstrip(), style=style)

    with console:  # which prints it all at once, so that a notebook shows one block
        say("")
        headings = {name: _wrapped(name, widths[name]).split("\n") for name in shown}
        for up in range(max(map(len, headings.values()), default=0), 0, -1):
            print_line({name: lines[-up] if up <= len(lines) else "" for name, lines in headings.items()}, "bold")
        for row in (dict(zip(columns, cells)) for cells in zip(*columns.values())):
            if header[0] in apart:
                say(row[header[0]])
            print_line(row)
            for name in apart:
                if row[name] and name != header[0]:
                    say(f"  {name}: {row[name]}")
        say("")
    return [name for name in columns if name not in (*shown, *apart)]


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 100 * 3600 else f"{seconds / 86400:,.0f} days"


def amount(count: float) -> str:
    """A count to three figures, such as 115k or 1.43M."""
    count = float(f"{count:.3g}")
    for unit, suffix in (1e9, "B"), (1e6, "M"), (1e3, "k"):
        if count >= unit:
            return f"{count / unit:g}{suffix}"
    return f"{count:g}"


@contextmanager
def progress(label: str, total: int | None, start: int = 0) -> Iterator[Callable[[int, str], None]]:
    """Yields `update(done, detail)`, which moves a bar on a terminal and elsewhere prints a line when there is news."""
    columns = TextColumn(label, markup=False), BarColumn(16), TextColumn("{task.description}", markup=False)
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
