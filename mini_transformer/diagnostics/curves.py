"""A loss curve and its events, from a run folder or from anyone's CSV."""

import csv
import math
import re
from pathlib import Path
from typing import Any

from mini_transformer.diagnostics.monitor import replay
from mini_transformer.errors import InputError, first_line
from mini_transformer.storage.folder import RunFolder
from mini_transformer.storage.records import Event, StepRow

MAX_BYTES = 2**28
# For each column, patterns that its name may match; the first that matches any name decides.
NAMES = {
    "step": (r"_?steps?", r"(.*[ /_.])?(global_?step|steps?|iter|iterations?)"),
    "loss": (
        r"loss",
        r"(.* - )?(train(ing)?[ /_.])?loss",
        r"(?!.*(val|eval|test).{0,7}loss).*loss(?!.*__m(in|ax)).*",
        "value",
    ),
    "lr": (r"(.*[ /_.])?(lr|learning[ _]rate)",),
}
BLANK = ("", "na", "n/a", "null", "none")


def read_curve(path: Path, step: str | None, loss: str | None, lr: str | None) -> tuple[list[StepRow], list[Event]]:
    """A run gives the events that it recorded, with their measured causes. A file's come from the losses alone."""
    if path.is_dir():
        folder = RunFolder(path)
        rows = folder.metrics
        events = folder.events if (path / "events.jsonl").exists() else replay(rows)
    else:
        if not path.is_file():
            raise InputError(f"{path}: no such file or run folder. Check the path.")
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is past the limit of {MAX_BYTES >> 20} MB. Keep only its step and loss columns.")
        rows = _read_csv(path, {"step": step, "loss": loss, "lr": lr})
        events = replay(rows)
    if not rows:
        raise InputError(f"{path} holds no losses. Give a run folder, or a CSV with a header and a row for each step.")
    return rows, events


def _find(header: list[str], kind: str, given: str | None, path: Path) -> int | None:
    names = [name.strip().casefold() for name in header]
    for pattern in [re.escape(given.strip().casefold())] if given else NAMES[kind]:
        found = [i for i, name in enumerate(names) if re.fullmatch(pattern, name)]
        if len(found) == 1:
            return found[0]
        if found and kind != "lr":
            options = ", ".join(repr(header[i]) for i in found)
            raise InputError(f"{path} has several {kind} columns: {options}. Choose one with --{kind}-column.")
    if given or kind == "loss":
        raise InputError(
            f"{path} has no column '{given or kind}' in its first line, only {', '.join(map(repr, header[:30]))}. "
            f"Name one with --{kind}-column, and remove any lines above the header."
        )
    return None


def _read_csv(path: Path, given: dict[str, str | None]) -> list[StepRow]:
    try:
        lines = path.read_text("utf-8-sig").splitlines(keepends=True)
        first = next((line for line in lines if line.strip(",;\t \n")), "")
        reader = csv.reader(
            lines, delimiter=max(",;\t", key=first.count) if re.search("[,;\t]", first) else ",", skipinitialspace=True
        )
        table = [(reader.line_num, cells) for cells in reader if any(cell.strip() for cell in cells)]
    except (OSError, UnicodeError, csv.Error) as error:
        raise InputError(f"Cannot read {path} as a UTF-8 CSV: {first_line(error)}. Save it as one.") from None
    if not table:
        return []
    header = table[0][1]
    columns = {kind: i for kind in NAMES if (i := _find(header, kind, given[kind], path)) is not None}
    rows: dict[int, StepRow] = {}  # a step that was logged again, after a restart, keeps its later value
    for count, (line, cells) in enumerate(table[1:], 1):
        if any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(f"{path}, line {line} has more cells than the header. Mend or remove it.")
        row: Any = {} if "step" in columns else {"step": count}
        for kind, i in columns.items():
            if i < len(cells) and cells[i].strip().casefold() not in BLANK:
                row[kind] = _number(cells[i], kind, f"{path}, line {line}")
        if "loss" in row and "step" not in row:
            raise InputError(f"{path}, line {line} has a loss but no step. Mend or remove it.")
        if "loss" in row:
            rows[row["step"]] = row
    ordered = [rows[step] for step in sorted(rows)]
    # Tools write NaN for a gap, and inf for a step that fp16 skipped. They mark a divergence only at the end.
    last = max((row["step"] for row in ordered if math.isfinite(row["loss"])), default=-1)
    return [row for row in ordered if math.isfinite(row["loss"]) or row["step"] > last]


def _number(cell: str, kind: str, where: str) -> float:
    try:
        value = float(cell)
        if kind == "step" and (value < 0 or not value.is_integer()):
            raise ValueError
    except ValueError:
        expected = "a whole number, 0 or more," if kind == "step" else "a number with a decimal point,"
        raise InputError(f"{where}: the {kind} {cell[:40]!r} should be {expected} without separators.") from None
    return int(value) if kind == "step" else value
