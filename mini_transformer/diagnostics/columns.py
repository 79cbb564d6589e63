"""A log's records as columns of numbers, and the choice among them.

The loss is the plainest name with "loss" in it, and never a scale, a rate or an accuracy. The step is the trainer's
global step before a logger's. An LR that is printed only once is a setting, and is ignored.
"""

import itertools
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mini_transformer.diagnostics.log_files import Record
from mini_transformer.diagnostics.names import (
    HELD_OUT,
    LIKE_A_LOSS,
    OTHER_METRICS,
    is_clock,
    is_date,
    is_held_out,
    is_loss,
    is_lr,
    is_run_label,
    loss_rank,
    step_rank,
    words,
)
from mini_transformer.errors import InputError
from mini_transformer.reading.table import column_key, find_column

BLANK = ("", "na", "n/a", "null", "none", "-")
TAGS, PHASES = ("tag", "metric", "key", "name", "variable"), ("split", "phase", "mode", "stage", "set", "type", "event")
PATTERN_ADVICE = r"For other console output, give a pattern: --pattern '(?P<step>\d+) (?P<loss>\S+)'."


@dataclass
class Column:
    rows: array = field(default_factory=lambda: array("q"))
    values: array = field(default_factory=lambda: array("d"))
    fault: str | None = None  # about its first cell that is not a number


class Log:
    """Keeps only what may be a step, a loss or a learning rate, so that a long log fits in memory."""

    def __init__(self, path: Path, records: Iterable[tuple[int, Record]], given: set[str]) -> None:
        self.path, self.given = path, given
        self.columns: dict[str, Column] = defaultdict(Column)
        self.names: dict[str, bool] = {}  # all that were seen, and whether each is kept
        self.label_names: set[str] = set()  # of the columns that may name a run
        self.labels: dict[str, int] = {}  # a number for each thing that those columns say
        self.titles: set[str] = set()  # the words that rows begin with
        self.lines, self.row_labels = array("q"), array("q")
        for line, record in records:
            self._add(line, _widened(record))
        self.numeric = [name for name, column in self.columns.items() if not column.fault]

    def _keeps(self, name: str) -> bool:
        if is_run_label(name):
            self.label_names.add(name)
        if column_key(name) in (*self.given, "value", "epoch"):
            return True
        return any(test(name) for test in (is_loss, is_held_out, step_rank, is_lr, is_clock))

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
        for name, cell in itertools.islice(record.items(), 1):
            if isinstance(cell, str) and not is_date(name) and not re.fullmatch(r"[\d\W]*|[-+.\d]+[eE][-+]\d+", cell):
                self.titles.add(cell)
        label = " ".join(f"{name}={record[name]}" for name in sorted(record.keys() & self.label_names))
        self.row_labels.append(self.labels.setdefault(label, len(self.labels)))
        self.lines.append(line)

    def dense(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """A value for each row, and whether the row has one."""
        column = self.columns[name]
        if column.fault:
            raise InputError(f"{self.path}, {column.fault}.")
        values, present = np.full(len(self.lines), np.nan), np.zeros(len(self.lines), bool)
        values[np.asarray(column.rows)], present[np.asarray(column.rows)] = column.values, True
        return values, present

    def has_any(self, names: list[str]) -> np.ndarray:
        """For each row, whether it has a value in one of these columns."""
        return np.any([self.dense(name)[1] for name in names], 0)

    def named(self, given: str, kind: str) -> str:
        if name := find_column(self.columns, given, self.path):
            return name
        raise self.absent(given, kind)

    def absent(self, name: str, kind: str) -> InputError:
        if not self.lines or (not self.columns and len(self.names) < 2):
            return InputError(f"{self.path} holds no losses. Give a run folder, or a log of losses. {PATTERN_ADVICE}")
        listing = ", ".join(map(repr, itertools.islice(self.names, 30)))
        return InputError(
            f"{self.path} has no values of '{name}', only of {listing}. Name one with --{kind}-column. {PATTERN_ADVICE}"
        )

    def _best_losses(self, held_out: bool) -> list[str]:
        """Several are returned only if nothing in their names or lengths sets one above the rest."""
        names = [name for name in self.columns if is_loss(name) and is_held_out(name) == held_out]
        recurring = [name for name in names if len(self.columns[name].rows) > 1]
        if not recurring and len(names) > 10 and not held_out:
            raise InputError(
                f"{self.path} has a key for each step, such as '{names[-1]}', and no value that recurs. "
                "Save it with a row or a record for each step."
            )
        counts = Counter[tuple[str, ...]]()  # the same metric of several runs is counted together
        for name in names:
            counts[words(name)] += len(self.columns[name].rows)

        def merit(name: str) -> tuple[int, bool, int, bool]:
            count = counts[words(name)] if loss_rank(name) == 3 else 0
            return loss_rank(name), "test" not in words(name), count, words(name) == ("loss",)

        best = max(map(merit, recurring or names), default=None)
        return [name for name in recurring or names if merit(name) == best]

    @property
    def held_out(self) -> list[str]:
        """The series that were measured on held-out text, whatever they are."""
        names = [name for name in self.numeric if is_held_out(name) and not step_rank(name)]
        return [name for name in names if len(self.columns[name].rows) > 1]

    def validation_losses(self, losses: list[str]) -> list[str]:
        """Those that go with these training losses."""
        runs = {name.rpartition(" - ")[0] for name in losses}  # W&B's prefix
        names = self._best_losses(held_out=True)
        if not names and "train" in words(losses[0]):  # such as `val_bpb` beside `train_bpb`
            metric = set(words(losses[0])) - {"train"}
            names = [name for name in self.held_out if set(words(name)) - HELD_OUT == metric]
        names = names or [
            name for name in self.held_out if LIKE_A_LOSS & set(words(name)) and "best" not in words(name)
        ]
        names = [name for name in names if name.rpartition(" - ")[0] in runs and name not in losses]
        return names if len(names) <= len(losses) else []

    def training_losses(self) -> list[str]:
        if names := self._best_losses(held_out=False):
            return names
        name = next((name for name in self.columns if name.casefold() == "value"), None)
        if name is None and (names := self._best_losses(held_out=True)):
            return names
        if name is None:
            raise self.absent("loss", "loss")
        # TensorBoard's export calls every metric Value, and names it only in the file's name.
        values, title = np.asarray(self.columns[name].values), set(words(self.path.stem))
        like_another = len(values) and np.nanmax(values) <= 1 and (np.nanmax(values) < 0.1 or values[-1] >= values[0])
        if title & {"scale"} or ("loss" not in title and (title & OTHER_METRICS or like_another)):
            raise InputError(
                f"{self.path} seems to hold another metric than a loss. If it is a loss, add --loss-column={name}."
            )
        return [name]

    def _recurring(self, names: Iterable[str], present: np.ndarray, share: float) -> list[str]:
        """The series among these: each is logged anew for at least that share of the given rows. A setting is not."""
        rows = np.flatnonzero(present)
        least = max(min(3, len(rows)), share * len(rows))
        return [name for name in names if len(np.unique(np.searchsorted(rows, self.columns[name].rows))) >= least]

    def learning_rates(self, present: np.ndarray) -> list[str]:
        return self._recurring(filter(is_lr, self.numeric), present, 0.005)

    def step_column(self, present: np.ndarray) -> str | None:
        """The step that is logged beside the given rows."""
        count = max(present.sum(), 1)

        def is_sound(name: str) -> bool:
            column = self.columns[name]
            changes = len(column.values) < 3 or min(column.values) < max(column.values)
            return changes and name in recurring

        def merit(name: str) -> tuple[float, int]:
            return round(present[np.asarray(self.columns[name].rows)].sum() / count, 1), step_rank(name)

        names = [name for name in self.columns if step_rank(name)]
        recurring = set(self._recurring(names, present, 0.005))
        # A column with a cell that is no number stays in, so that the cell is reported.
        faulty = {name for name in names if self.columns[name].fault and len(words(name)) == 1}
        return max((name for name in names if name in faulty or is_sound(name)), key=merit, default=None)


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
