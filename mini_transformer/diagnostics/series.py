"""One logged value against the step."""

import itertools
from typing import NamedTuple

import numpy as np

from mini_transformer.diagnostics.columns import Log
from mini_transformer.diagnostics.names import is_clock, words
from mini_transformer.errors import InputError

MAX_PARTS = 100  # columns that may be the parts of one run


class Series(NamedTuple):
    rows: np.ndarray  # in the log
    steps: np.ndarray
    values: np.ndarray

    def take(self, index: np.ndarray | slice) -> "Series":
        return Series(self.rows[index], self.steps[index], self.values[index])


def training_series(log: Log, names: list[str], step: str | None) -> Series:
    """Several columns are one run's parts if they follow one another. Without a step, the losses are numbered."""
    several = InputError(
        f"{log.path} has several loss columns: {', '.join(map(repr, names[:10]))}. Choose one with --loss-column."
    )
    if len(names) > MAX_PARTS or len(set(map(words, names))) > 1:
        raise several
    present = log.has_any(names)
    steps, has_step = _steps(log, step) if step else (np.cumsum(present), present)
    if not has_step[present].any():  # each step is on a line of its own, above its loss
        last_row_with_step = np.maximum.accumulate(np.where(has_step, np.arange(len(steps)), 0))
        steps, has_step = steps[last_row_with_step], present

    parts = _parts(log, names, steps, has_step)
    for first, then in itertools.pairwise(parts):
        if then.steps.min() < first.steps.max() or then.steps.min() == first.steps.min():
            raise several
    series = Series(*map(np.concatenate, zip(*parts)))
    clock = next(filter(is_clock, log.numeric), None)
    if clock and np.isfinite(times := log.dense(clock)[0][series.rows]).all():
        return series.take(np.argsort(times, kind="stable"))  # a spreadsheet may have sorted the rows by step
    return series


def series_beside(log: Log, names: list[str], step: str | None, training: Series) -> Series:
    """Of validation losses or learning rates. Without steps of their own, they take those of the loss above them."""
    present = log.has_any(names)
    if not step or not log.has_any([step])[present].any():
        step = log.step_column(present)
    if step and log.has_any([step])[present].any():
        steps, has_step = _steps(log, step)
    else:
        above = np.maximum(np.searchsorted(training.rows, np.arange(len(present)), "right") - 1, 0)
        steps, has_step = training.steps[above], present
    return Series(*map(np.concatenate, zip(*_parts(log, names, steps, has_step))))


def _parts(log: Log, names: list[str], steps: np.ndarray, has_step: np.ndarray) -> list[Series]:
    """A series for each column, in the order of their first steps."""
    parts = []
    for values, has_value in map(log.dense, names):
        rows = np.flatnonzero(has_value & has_step)
        parts.append(Series(rows, steps[rows], values[rows]))
    return sorted((part for part in parts if part.steps.size), key=lambda part: part.steps.min()) or parts[:1]


def _steps(log: Log, name: str) -> tuple[np.ndarray, np.ndarray]:
    values, present = log.dense(name)
    if (bad := np.flatnonzero(present & ~((values >= 0) & (values < 2**53) & (values == np.round(values))))).size:
        raise InputError(
            f"{log.path}, line {log.lines[bad[0]]}: the step {values[bad[0]]:g} should be a whole number, 0 or more."
        )
    steps = np.where(present, values, 0).astype(np.int64)
    epoch = next((name for name in log.numeric if name.casefold() == "epoch"), None)
    if epoch and present.sum() > 1:  # steps that start again in each epoch are counted on
        rows, epochs = np.flatnonzero(present), np.fmax.accumulate(log.dense(epoch)[0])
        change = np.diff(steps[rows])
        again = (change < 0) & (np.diff(np.floor(epochs[rows])) > 0)
        spacing = int(np.median(change[change > 0])) if (change > 0).any() else 1
        steps[rows[1:]] += np.cumsum(np.where(again, spacing - change, 0))
    return steps, present


def without_gaps(series: Series) -> Series:
    """Tools write NaN, inf or 0 for a step that was skipped. They mark a divergence only at the end."""
    real = np.isfinite(series.values) & (series.values != 0)
    return series.take(real | ~np.logical_or.accumulate(real[::-1])[::-1])
