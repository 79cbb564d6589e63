"""A loss curve and its events, from a run folder or from any trainer's log."""

import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mini_transformer.diagnostics.columns import Log
from mini_transformer.diagnostics.curve import Curve
from mini_transformer.diagnostics.monitor import replay
from mini_transformer.diagnostics.names import is_clock, is_lr, words
from mini_transformer.errors import InputError
from mini_transformer.reading.text import suffix
from mini_transformer.storage.folder import RunFolder

MAX_BYTES, MAX_LOGS = 2**28, 50
LOG_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".log", ".out", ".txt")


class Series(NamedTuple):
    rows: np.ndarray  # in the log
    steps: np.ndarray
    values: np.ndarray

    def take(self, index: np.ndarray) -> "Series":
        return Series(self.rows[index], self.steps[index], self.values[index])


def read_curve(path: Path, step: str | None, loss: str | None, lr: str | None) -> Curve:
    """A run gives the events that it recorded, with their measured causes. A log's come from its losses alone."""
    if (path / "run.json").is_file():
        if not (curve := Curve.of_run(RunFolder(path))).steps.size:
            raise InputError(f"{path} holds no losses yet. Train it first.")
        return curve
    if not path.exists():
        raise InputError(f"{path}: no such file or run folder. Check the path.")
    curve = _only_log(path, step, loss, lr) if path.is_dir() else _read_log(path, step, loss, lr)
    curve.events = replay(curve.rows())
    return curve


def _only_log(folder: Path, *columns: str | None) -> Curve:
    files = sorted(path for path in folder.rglob("*") if suffix(path) in LOG_SUFFIXES or "tfevents" in path.name)
    if len(files) > MAX_LOGS:
        raise InputError(f"{folder} holds over {MAX_LOGS} files that may be logs. Name one.")
    curves, refusals = {}, []
    for path in files:
        try:
            curves[path] = _read_log(path, *columns)
        except InputError as error:
            refusals.append(error)
    curves = {path: curve for path, curve in curves.items() if len(curve.steps) > 1} or curves  # not a summary
    if len(curves) > 1:
        raise InputError(f"{folder} holds several logs: {', '.join(map(str, list(curves)[:10]))}. Name one.")
    if not curves and len(refusals) == 1:
        raise refusals[0]
    if not curves:
        raise InputError(f"{folder} holds no losses that can be read. Name its log.")
    return next(iter(curves.values()))


def _read_log(path: Path, step: str | None, loss: str | None, lr: str | None) -> Curve:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is past the limit of {MAX_BYTES >> 20} MB. Keep only its step and loss columns.")
    log = Log(path, filter(None, (step, loss, lr)))
    step, lr = step and log.named(step, "step"), lr and log.named(lr, "lr")
    losses = [log.named(loss, "loss")] if loss else log.training_losses()
    logged, step = _series(log, losses, step)
    run = {name.rpartition(" - ")[0] for name in losses}  # W&B's prefix
    held_out = [
        name for name in log.best_losses(held_out=True) if name.rpartition(" - ")[0] in run and name not in losses
    ]
    held_out = held_out if len(held_out) <= len(losses) else []
    rates = [lr] if lr else [name for name in log.columns if is_lr(name) and not log.columns[name].fault]

    restarts = _restarts(log, logged)
    train = _without_gaps(_latest(logged, restarts))
    if not train.steps.size:
        raise InputError(f"{path} holds no losses. Give a run folder, or a log with a loss for each step.")
    curve, rows = Curve(train.steps, train.values), len(log.lines)
    used = {"step": step or "the row's number", "loss": " then ".join(losses)}
    if held_out and (val := _latest(_series(log, held_out, step, logged)[0], restarts)).steps.size:
        finite = np.isfinite(val.values)
        curve.val_steps, curve.val_loss = val.steps[finite], val.values[finite]
        used["validation loss"] = " then ".join(held_out)
    if len(rates) == 1 and (rate := _latest(_series(log, rates, step, logged)[0], restarts)).steps.size:
        curve.lr, used["learning rate"] = np.interp(train.steps, rate.steps, np.nan_to_num(rate.values)), rates[0]
    curve.notes.append(f"Read {path}. Columns: {'; '.join(f'{kind} from {name}' for kind, name in used.items())}.")
    curve.notes.append(
        f"Rows left out: {rows - len(train.steps):,} of {rows:,}. Without a loss: {rows - len(logged.steps):,}. "
        f"Gaps, repeats or of an abandoned attempt: {len(logged.steps) - len(train.steps):,}."
    )
    curve.notes += [f"It restarts from step {at:,} at line {log.lines[row]:,}." for row, at in restarts[:10]]
    return curve


def _series(log: Log, names: list[str], step: str | None, beside: Series | None = None) -> tuple[Series, str | None]:
    """Several columns are one run's parts if they follow one another. A value without a step goes with `beside`."""
    dense = [log.dense(name) for name in names]
    present = np.any([has for _, has in dense], 0)
    if not step or (beside is not None and not log.dense(step)[1][present].any()):
        step = log.step_column(present)
    if step:
        steps, has_step = _steps(log, step)
    else:  # the training losses are numbered, and any other series follows them
        steps, has_step = np.cumsum(present), present & (beside is None)
    if beside is not None and not has_step[present].any():
        steps = beside.steps[np.maximum(np.searchsorted(beside.rows, np.arange(len(present)), "right") - 1, 0)]
        has_step = present
    elif not has_step[present].any():  # each step is on a line of its own, above its loss
        steps, has_step = steps[np.maximum.accumulate(np.where(has_step, np.arange(len(present)), 0))], present
    parts = [Series(rows := np.flatnonzero(has & has_step), steps[rows], values[rows]) for values, has in dense]
    parts = sorted((part for part in parts if part.steps.size), key=lambda part: part.steps.min()) or parts[:1]
    apart = all(first.steps.max() <= then.steps.min() != first.steps.min() for first, then in itertools.pairwise(parts))
    if beside is None and not (apart and len(set(map(words, names))) == 1):
        raise InputError(
            f"{log.path} has several loss columns: {', '.join(map(repr, names))}. Choose one with --loss-column."
        )
    series = Series(*map(np.concatenate, zip(*parts)))
    clock = next((name for name in log.columns if is_clock(name) and not log.columns[name].fault), None)
    if clock and beside is None and np.isfinite(times := log.dense(clock)[0][series.rows]).all():
        series = series.take(np.argsort(times, kind="stable"))  # a spreadsheet may have sorted them by step
    return series, step


def _steps(log: Log, name: str) -> tuple[np.ndarray, np.ndarray]:
    values, present = log.dense(name)
    if (bad := np.flatnonzero(present & ~((values >= 0) & (values < 2**53) & (values == np.round(values))))).size:
        raise InputError(
            f"{log.path}, line {log.lines[bad[0]]}: the step {values[bad[0]]:g} should be a whole number, 0 or more."
        )
    steps = np.where(present, values, 0).astype(np.int64)
    epoch = next((name for name in log.columns if name.casefold() == "epoch" and not log.columns[name].fault), None)
    if epoch and present.sum() > 1:  # steps that start again in each epoch are counted on
        rows, epochs = np.flatnonzero(present), np.fmax.accumulate(log.dense(epoch)[0])
        change = np.diff(steps[rows])
        again = (change < 0) & (np.diff(np.floor(epochs[rows])) > 0)
        spacing = int(np.median(change[change > 0])) if (change > 0).any() else 1
        steps[rows[1:]] += np.cumsum(np.where(again, spacing - change, 0))
    return steps, present


def _restarts(log: Log, series: Series) -> list[tuple[int, int]]:
    """The row and step at which each later attempt begins. Refuses a log that holds several runs."""
    steps, runs = series.steps, np.asarray(log.runs)[series.rows]
    firsts = [steps[runs == run].min() for run in np.unique(runs)[:100]]
    if len(set(firsts)) < len(firsts):
        raise InputError(
            f"{log.path} holds several runs, told apart by {', '.join(sorted(log.run_labels))}. Keep the rows of one."
        )
    if ((np.diff(steps) == 0) & (np.abs(np.diff(series.values)) > 0)).sum() > max(len(steps) / 3, 2):
        raise InputError(
            f"{log.path} has several losses at most steps, as from several runs or processes. "
            "Keep the rows of one, or name another --step-column."
        )
    starts = np.flatnonzero(np.diff(steps) < 0) + 1
    if len(starts) > len(steps) / 10:  # it is merely out of order
        return []
    restarts = []
    for start, end in itertools.pairwise([*starts, len(steps)]):
        if end - start > 2 and ((steps[:start] >= steps[start]) & (steps[:start] <= steps[end - 1])).any():
            restarts.append((int(series.rows[start]), int(steps[start])))
    return restarts


def _latest(series: Series, restarts: list[tuple[int, int]]) -> Series:
    """In the order of steps, without what a restart abandoned. A step that was logged again keeps its later value."""
    for row, step in restarts:
        series = series.take((series.rows >= row) | (series.steps < step))
    return series.take(len(series.steps) - 1 - np.unique(series.steps[::-1], return_index=True)[1])


def _without_gaps(series: Series) -> Series:
    """Tools write NaN, inf or 0 for a step that was skipped. They mark a divergence only at the end."""
    real = np.isfinite(series.values) & (series.values != 0)
    return series.take(real | ~np.logical_or.accumulate(real[::-1])[::-1])
