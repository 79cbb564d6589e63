"""A log's records as columns of numbers, and the choice among them."""

import itertools
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mini_transformer.diagnostics.log_files import Record, read_records
from mini_transformer.diagnostics.names import (
    OTHER_METRICS,
    is_clock,
    is_held_out,
    is_loss,
    is_lr,
    is_run_label,
    loss_rank,
    step_rank,
    words,
)
from mini_transformer.errors import InputError

BLANK = ("", "na", "n/a", "null", "none", "-")
TAGS, PHASES = ("tag", "metric", "key", "name", "variable"), ("split", "phase", "mode", "stage", "set", "type", "event")


@dataclass
class Column:
    rows: array = field(default_factory=lambda: array("q"))
    values: array = field(default_factory=lambda: array("d"))
    fault: str | None = None  # about its first cell that is not a number


class Log:
    """Keeps only what may be a step, a loss or a learning rate, so that a long log fits in memory."""

    def __init__(self, path: Path, given: Iterable[str]) -> None:
        self.path, self.given = path, {name.strip().casefold() for name in given}
        self.columns: dict[str, Column] = defaultdict(Column)
        self.names: dict[str, bool] = {}  # all that were seen, and whether each is kept
        self.lines, self.runs = array("q"), array("L")  # for each row: its line, and a hash of what names its run
        self.run_labels: set[str] = set()
        for line, record in read_records(path):
            self._add(line, _widened(record))

    def _keeps(self, name: str) -> bool:
        if is_run_label(name):
            self.run_labels.add(name)
        plain = name.strip().casefold()
        return plain in (*self.given, "value", "epoch") or any(
            test(name) for test in (is_loss, step_rank, is_lr, is_clock)
        )

    def _add(self, line: int, record: Record) -> None:
        for name, cell in record.items():
            if name not in self.names:
                self.names[name] = self._keeps(name)
            if self.names[name] and not _is_blank(cell):
                column = self.columns[name]
                try:
                    column.values.append(float(cell))
                    column.rows.append(len(self.lines))
                except (TypeError, ValueError, OverflowError):
                    fault = f"line {line}: the {name} {str(cell)[:40]!r} should be a number, without separators"
                    column.fault = column.fault or fault
        labels = [record.get(name) for name in self.run_labels]
        self.runs.append(zlib.crc32(repr(labels).encode()) if labels else 0)
        self.lines.append(line)

    def dense(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """A value for each row, and whether the row has one."""
        column = self.columns[name]
        if column.fault:
            raise InputError(f"{self.path}, {column.fault}.")
        values, present = np.full(len(self.lines), np.nan), np.zeros(len(self.lines), bool)
        values[np.asarray(column.rows)], present[np.asarray(column.rows)] = column.values, True
        return values, present

    def named(self, given: str, kind: str) -> str:
        for name in self.columns:
            if name.strip().casefold() == given.strip().casefold():
                return name
        raise self._absent(given, kind)

    def _absent(self, name: str, kind: str) -> InputError:
        if not self.columns and not any(map(is_loss, self.names)) and len(self.names) < 2 or not self.lines:
            return InputError(f"{self.path} holds no losses. Give a run folder, or a log with a loss for each step.")
        listing = ", ".join(map(repr, itertools.islice(self.names, 30)))
        return InputError(f"{self.path} has no values of '{name}', only of {listing}. Name one with --{kind}-column.")

    def best_losses(self, held_out: bool) -> list[str]:
        """Several are returned only if nothing in their names or lengths sets one above the rest."""
        names = [name for name in self.columns if is_loss(name) and is_held_out(name) == held_out]

        def merit(name: str) -> tuple[object, ...]:
            same = [other for other in names if words(other) == words(name)]  # the same metric of other runs
            count = sum(len(self.columns[other].rows) for other in same)
            return (
                count > 1,
                loss_rank(name),
                "test" not in words(name),
                count if loss_rank(name) == 3 else 0,
                words(name) == ("loss",),
            )

        return [name for name in names if merit(name) == max(map(merit, names))]

    def training_losses(self) -> list[str]:
        if names := self.best_losses(held_out=False):
            return names
        name = next((name for name in self.columns if name.casefold() == "value"), None)
        if name is None:
            raise self._absent("loss", "loss")
        # TensorBoard's export calls every metric Value, and names it only in the file's name.
        values, title = np.asarray(self.columns[name].values), set(words(self.path.stem))
        like_another = len(values) and np.nanmax(values) <= 1 and (np.nanmax(values) < 0.1 or values[-1] >= values[0])
        if title & {"scale"} or ("loss" not in title and (title & OTHER_METRICS or like_another)):
            raise InputError(
                f"{self.path} seems to hold another metric than a loss. If it is a loss, add --loss-column={name}."
            )
        return [name]

    def step_column(self, present: np.ndarray) -> str | None:
        """The step that is logged beside the given rows."""

        def merit(name: str) -> tuple[float, int]:
            return round(present[np.asarray(self.columns[name].rows)].sum() / max(present.sum(), 1), 1), step_rank(name)

        return max(filter(step_rank, self.columns), key=merit, default=None)


def _is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and cell.strip().casefold() in BLANK)


def _widened(record: Record) -> Record:
    """A row of a long table, such as (step, tag, value), or one that a `split` marks as held out, in the usual form."""
    lower = {name.casefold(): name for name in record}
    tag = next((lower[name] for name in TAGS if name in lower and isinstance(record[lower[name]], str)), None)
    if tag and "value" in lower:
        record[record.pop(tag).strip()] = record.pop(lower["value"])
    if any(is_held_out(str(record[lower[name]])) for name in PHASES if name in lower):
        return {
            f"val {name}" if is_loss(name) and not is_held_out(name) else name: cell for name, cell in record.items()
        }
    return record
