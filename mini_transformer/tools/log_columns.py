"""A log's columns, and which of them are the step, the loss, the validation loss and the learning rate.

A column is taken unasked if it has a well-known name, or is the only one that may be meant. Otherwise the user chooses.
"""

import itertools
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mini_transformer.data.rows import BLANK, column_key, find_column
from mini_transformer.errors import InputError

# For each flag, such as --loss-column, the well-known names with the best first.
KNOWN_NAMES = {
    "loss": ("loss", "train loss", "training loss", "train loss step", "loss train", "lm loss"),
    "val": ("val loss", "valid loss", "validation loss", "eval loss", "dev loss", "loss val", "test loss"),
    "step": ("global step", "trainer global step", "train global step", "step", "steps", "iter", "iteration"),
    "lr": ("lr", "learning rate"),
}
HELD_OUT = {"val", "valid", "validation", "eval", "evaluation", "test", "dev"}
LOSS_WORDS = {"loss", "losses", "nll", "bpb", "bpc", "bits"}
NOT_LOSSES = {"acc", "accuracy", "top", "f", "auc", "bleu", "epoch", "tokens", "norm", "mfu", "runtime", "second"}
STEP_WORDS = {"step", "steps", "iter", "iters", "iteration", "iterations", "it", "updates", "batch"}
ABOUT_ANOTHER = {"scale", "scaler", "weight", "min", "max", "std", "best", "per", "time", "ms", "sec", "s"}
LEADING_NUMBER = "the line's first number"
RUN_LABELS = {"run", "run id", "run name", "name", "seed", "trial", "experiment", "exp", "model", "variant", "config"}
PATTERN_ADVICE = r"For other console output, give a pattern: --pattern '(?P<step>\d+) (?P<loss>\S+)'."
LogRecord = dict[str, Any]


@lru_cache(maxsize=4096)
def words(name: str) -> tuple[str, ...]:
    """The words of the metric itself. W&B puts the run's name and a dash before it."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[a-z])(?=loss)", " ", name.rpartition(" - ")[2])
    return tuple(re.findall("[a-z]+", spaced.lower()))


@lru_cache(maxsize=4096)
def kind_of(name: str) -> str | None:
    """What a column may be: `loss`, `val`, `step` or `lr`."""
    found = words(name)
    if ABOUT_ANOTHER.intersection(found) - ({"per"} if "bits" in found else set()) and name != LEADING_NUMBER:
        return None
    if LOSS_WORDS.intersection(found):
        return "val" if HELD_OUT.intersection(found) else "loss"
    if name == LEADING_NUMBER or STEP_WORDS.intersection(found[-1:]):
        return "step"
    return "lr" if "lr" in found or found[-2:] == ("learning", "rate") else None


class Series(NamedTuple):
    """One logged value against the step."""

    rows: np.ndarray  # in the log
    steps: np.ndarray
    values: np.ndarray

    def take(self, index: np.ndarray | slice) -> "Series":
        return Series(self.rows[index], self.steps[index], self.values[index])


@dataclass
class Column:
    rows: array = field(default_factory=lambda: array("q"))
    values: array = field(default_factory=lambda: array("d"))
    fault: str | None = None  # about its first cell that is not a number


class Log:
    """Keeps only the columns that may be needed, so that a long log fits in memory."""

    def __init__(self, path: Path, records: Iterable[tuple[int, LogRecord]], given: set[str]) -> None:
        self.path, self.given = path, given
        self.columns: dict[str, Column] = defaultdict(Column)
        self.names: dict[str, bool] = {}  # all that were seen, and whether each is kept
        self.unkept: Counter[str] = Counter()  # how many values each of the others has
        self.labels: dict[str, int] = {}  # a number for each run that the log names
        self.titles: set[str] = set()  # the words that rows begin with
        self.lines, self.row_labels = array("q"), array("q")
        self._label_names: set[str] = set()
        for line, record in records:
            self._add(line, record)

    def _keeps(self, name: str) -> bool:
        if " ".join(words(name)) in RUN_LABELS:
            self._label_names.add(name)
        return bool(kind_of(name)) or column_key(name) in (*self.given, "value", "epoch", "wall time", "timestamp")

    def _add(self, line: int, record: LogRecord) -> None:
        for name, cell in record.items():
            if name not in self.names:
                self.names[name] = self._keeps(name)
            if not self.names[name]:
                self.unkept[name] += cell not in (None, "")
            elif cell is not None and str(cell).strip().casefold() not in BLANK:
                column = self.columns[name]
                try:
                    column.values.append(float(cell))
                    column.rows.append(len(self.lines))
                except (TypeError, ValueError, OverflowError):
                    fault = f"line {line}: the {name} {str(cell)[:40]!r} should be a number, without separators"
                    column.fault = column.fault or fault
        for name, cell in itertools.islice(record.items(), 1):
            is_date = bool({"time", "timestamp", "date", "datetime"} & set(words(name)))
            if isinstance(cell, str) and not is_date and not re.fullmatch(r"[\d\W]*|[-+.\d]+[eE][-+]\d+", cell):
                self.titles.add(cell)
        label = " ".join(f"{name}={record[name]}" for name in sorted(record.keys() & self._label_names))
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

    def candidates(self, kind: str, beside: str | None = None, among: list[str] | None = None) -> list[str]:
        """The columns that may be of this kind. A well-known name rules the others out."""
        names = [name for name in self.columns if kind_of(name) == kind] if among is None else among
        if beside:
            names = self._logged_beside(names, beside)
        else:  # a single value is a summary
            names = [name for name in names if len(self.columns[name].rows) > 1 or self.columns[name].fault] or names
        for known in KNOWN_NAMES[kind]:
            if found := [name for name in names if " ".join(words(name)) == known]:
                return [name for name in found if not name.startswith("_")] or found  # `_step` is W&B's own count
        return names

    def may_be_validation(self, *taken: str | None) -> list[str]:
        """All that recur, unless their names rule them out. Those that are logged least often come first."""
        losses = {name: len(column.rows) for name, column in self.columns.items() if kind_of(name) in ("loss", "val")}
        counts = {name: count for name, count in self.unkept.items() if name not in self._label_names} | losses
        other = NOT_LOSSES | ABOUT_ANOTHER
        names = [name for name in counts if LOSS_WORDS.intersection(words(name)) or other.isdisjoint(words(name))]
        return sorted((name for name in names if counts[name] > 1 and name not in taken), key=counts.__getitem__)

    def _logged_beside(self, names: list[str], beside: str) -> list[str]:
        """Those that recur as `beside` does, which a setting in a banner does not. Those on its rows come first."""
        rows = np.asarray(self.columns[beside].rows)
        least = max(min(3, len(rows)), len(rows) / 200)
        recurring = [name for name in names if len(np.unique(np.searchsorted(rows, self.columns[name].rows))) >= least]
        on_its_rows = [name for name in recurring if np.isin(rows, self.columns[name].rows).mean() > 0.9]
        faulty = [name for name in names if self.columns[name].fault and len(words(name)) == 1]
        return faulty or on_its_rows or recurring  # a faulty one is taken so that it is reported

    def choose(self, kind: str, names: list[str]) -> str | None:
        if len(names) > 1:
            listing = ", ".join(map(repr, names[:10]))
            raise InputError(f"{self.path} has several candidates: {listing}. Name one with --{kind}-column.")
        return next(iter(names), None)

    def loss_column(self) -> str:
        """TensorBoard's export calls every metric Value. One that stays under 1 may well be a rate or an accuracy."""
        names = self.candidates("loss") or self.candidates("val")
        if not names and (value := self._numeric_column("value")):
            names = [value] if kind_of(self.path.stem) == "loss" or max(self.columns[value].values) > 1 else []
        if len(names) > 1 and all(len(self.columns[name].rows) == 1 for name in names):
            raise InputError(f"{self.path} has one value for each key, such as {names[-1]!r}. Give each step a row.")
        if name := self.choose("loss", names):
            return name
        raise self.absent("loss", "loss")

    def step_column(self, beside: str) -> str | None:
        names = self.candidates("step", beside)
        return self.choose("step", [name for name in names if name != LEADING_NUMBER] or names)

    def losses(self, name: str, step: str | None) -> Series:
        """Reads the training losses. If there is no column of steps, they are numbered."""
        values, present = self.dense(name)
        steps, has_step = self._steps(step) if step else (np.cumsum(present), present)
        if not has_step[present].any():  # each step is on a line of its own, above its loss
            last_row_with_step = np.maximum.accumulate(np.where(has_step, np.arange(len(steps)), 0))
            steps, has_step = steps[last_row_with_step], present
        rows = np.flatnonzero(present & has_step)
        clock = self._numeric_column("wall time", "timestamp")
        if clock and np.isfinite(times := self.dense(clock)[0][rows]).all():
            rows = rows[np.argsort(times, kind="stable")]  # a spreadsheet may have sorted the rows by step
        return Series(rows, steps[rows], values[rows])

    def series_beside(self, name: str, step: str | None, losses: Series) -> Series:
        """Reads validation losses or LRs. If they have no steps of their own, they take those of the loss above."""
        values, present = self.dense(name)
        if not step or not self.dense(step)[1][present].any():
            step = self.step_column(name)
        if step and self.dense(step)[1][present].any():
            steps, has_step = self._steps(step)
        else:
            above = np.maximum(np.searchsorted(losses.rows, np.arange(len(present)), "right") - 1, 0)
            steps, has_step = losses.steps[above], present
        rows = np.flatnonzero(present & has_step)
        return Series(rows, steps[rows], values[rows])

    def _numeric_column(self, *keys: str) -> str | None:
        return next(
            (name for name, column in self.columns.items() if column_key(name) in keys and not column.fault), None
        )

    def _steps(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        values, present = self.dense(name)
        if (bad := np.flatnonzero(present & ~((values >= 0) & (values < 2**53) & (values == np.round(values))))).size:
            where = f"{self.path}, line {self.lines[bad[0]]}"
            raise InputError(f"{where}: the step {values[bad[0]]:g} should be a whole number, 0 or more.")
        steps = np.where(present, values, 0).astype(np.int64)
        if (epoch := self._numeric_column("epoch")) and present.sum() > 1:  # steps may restart in each epoch
            rows, epochs = np.flatnonzero(present), np.fmax.accumulate(self.dense(epoch)[0])
            change = np.diff(steps[rows])
            again = (change < 0) & (np.diff(np.floor(epochs[rows])) > 0)
            spacing = int(np.median(change[change > 0])) if (change > 0).any() else 1
            steps[rows[1:]] += np.cumsum(np.where(again, spacing - change, 0))
        return steps, present
