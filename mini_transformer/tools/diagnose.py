"""`diagnose` reads a loss curve and its events, from a run folder or from any trainer's log.

When a log's steps go back, the loss decides what happened. If it is near the loss that the step had before, the run was
restarted, and the abandoned rows do not count. Otherwise another run has begun. From the first step, only the very same
losses count as a restart, since two seeds are much alike.
"""

import itertools
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mini_transformer.data.rows import column_key
from mini_transformer.data.text import Encoding, given_encoding, require_small_log, suffix
from mini_transformer.errors import InputError
from mini_transformer.monitor.events import Curve, replay
from mini_transformer.monitor.spikes import SPIKE_SHARE, share_of_loss
from mini_transformer.storage.folder import RunFolder
from mini_transformer.tools.log_columns import Log, Series, kind_of
from mini_transformer.tools.log_files import read_records, records_by_pattern

MAX_LOGS = 50
LOG_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".log", ".out", ".txt")
MAX_RUNS = 200  # restarts included
NEIGHBOURS = 5  # the rows to either side of a step that say what its loss was


class Asked(NamedTuple):
    """What the user said about a log."""

    step: str | None = None
    loss: str | None = None
    val: str | None = None
    lr: str | None = None
    pattern: re.Pattern[str] | None = None
    run: int | None = None  # counted from 1
    encoding: Encoding = given_encoding()


def read_curve(path: Path, asked: Asked) -> Curve:
    """A run gives the events that it recorded, with their measured causes. A log's come from its losses alone."""
    if (path / "run.json").is_file():
        if not (curve := Curve.of_run(RunFolder(path))).steps.size:
            raise InputError(f"{path} holds no losses yet. Train it first.")
        if not RunFolder(path).config.train.diagnostics:
            curve.events = replay(curve.rows())
            curve.notes = [f"{path} had train.diagnostics off, so these events are from its losses alone."]
        return curve
    if not path.exists():
        raise InputError(f"{path}: no such file or run folder. Check the path.")
    curve = _only_log(path, asked) if path.is_dir() else _read_log(path, asked)
    curve.events = replay(curve.rows())
    return curve


def _only_log(folder: Path, asked: Asked) -> Curve:
    files = sorted(path for path in folder.rglob("*") if suffix(path) in LOG_SUFFIXES or "tfevents" in path.name)
    if len(files) > MAX_LOGS:
        raise InputError(f"{folder} holds over {MAX_LOGS} files that may be logs. Name one.")
    curves, refusals = {}, []
    for path in files:
        try:
            curves[path] = _read_log(path, asked)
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


def _read_log(path: Path, asked: Asked) -> Curve:
    require_small_log(path)
    given = {column_key(name) for name in (asked.step, asked.loss, asked.val, asked.lr) if name}
    if asked.pattern:
        log = Log(path, records_by_pattern(path, asked.encoding, asked.pattern), given)
    else:
        log = Log(path, read_records(path, asked.encoding, given), given)
    loss = log.named(asked.loss, "loss") if asked.loss else log.loss_column()
    step = log.named(asked.step, "step") if asked.step else log.step_column(loss)
    if not step and len(log.titles) > max(0.9 * len(log.lines), 2):
        raise InputError(
            f"{path} has no step, and each row has a name of its own, so they seem to be separate experiments. "
            "Judge those with `compare`, or name the step with --step-column."
        )
    if not (logged := log.losses(loss, step)).steps.size:
        raise log.absent("loss", "loss")
    runs = find_runs(log, logged)
    run = choose_run(log, runs, asked.run)
    train = _without_gaps(run.latest(run.losses))
    curve = Curve(train.steps, train.values)
    used = [f"step from {step or 'the number of the row'}", f"loss from {loss}"]

    def beside(name: str) -> Series:
        return part_of(run, log.series_beside(name, step, logged), log, runs)

    if asked.val:
        held_out = [log.named(asked.val, "val")]
    else:  # another run in the log may use another name
        title = loss.rpartition(" - ")[0]  # W&B's export has the run's name before each metric's
        names = [name for name in log.columns if kind_of(name) == "val" and name.rpartition(" - ")[0] == title]
        names = [name for name in names if len(runs) == 1 or beside(name).steps.size]
        held_out = log.candidates("val", among=[name for name in names if name != loss])
    if len(held_out) == 1 and (finite := np.isfinite((val := beside(held_out[0])).values)).any():
        curve.val_steps, curve.val_loss = val.steps[finite], val.values[finite]
        used.append(f"validation loss from {held_out[0]}")
    rates = [log.named(asked.lr, "lr")] if asked.lr else log.candidates("lr", loss)
    if len(rates) == 1 and (rate := beside(rates[0])).steps.size:
        curve.lr = np.interp(train.steps, rate.steps, np.nan_to_num(rate.values))
        used.append(f"learning rate from {rates[0]}")

    curve.notes.append(f"Read {path}. Columns: {'; '.join(used)}.")
    if not len(curve.val_steps):
        curve.notes.append(_no_validation(held_out if len(held_out) > 1 else log.may_be_validation(loss, step)))
    if len(rates) > 1:
        curve.notes.append(f"It has several learning rates: {', '.join(rates[:10])}. Choose one with --lr-column.")
    rows = len(log.lines)
    of_others = f" Of other runs: {len(logged.steps) - len(run.losses.steps):,}." if len(runs) > 1 else ""
    curve.notes.append(
        f"Rows left out: {rows - len(train.steps):,} of {rows:,}. Without a loss: {rows - len(logged.steps):,}. "
        f"Gaps, repeats or of an abandoned attempt: {len(run.losses.steps) - len(train.steps):,}.{of_others}"
    )
    curve.notes += [f"It restarts from step {at:,} at line {log.lines[row]:,}." for row, at in run.restarts[:10]]
    return curve


def _no_validation(candidates: list[str]) -> str:
    if not candidates:
        return "Overfitting was not looked for, since no validation loss was found."
    listing = " or ".join(map(repr, candidates[:10]))
    return f"Overfitting was not looked for. If {listing} is a validation loss, name it with --val-column."


def _without_gaps(series: Series) -> Series:
    """Tools write NaN, inf or 0 for a step that was skipped. They mark a divergence only at the end."""
    real = np.isfinite(series.values) & (series.values != 0)
    return series.take(real | ~np.logical_or.accumulate(real[::-1])[::-1])


@dataclass
class LoggedRun:
    losses: Series
    label: int | None = None  # if a column names the run: its number in `Log.labels`
    restarts: list[tuple[int, int]] = field(default_factory=list)  # the row and step at which each attempt begins

    def latest(self, series: Series) -> Series:
        """Orders a series by step, and drops what a restart abandoned. A step logged again keeps its later value."""
        for row, step in self.restarts:
            series = series.take((series.rows >= row) | (series.steps < step))
        return series.take(len(series.steps) - 1 - np.unique(series.steps[::-1], return_index=True)[1])


def find_runs(log: Log, losses: Series) -> list[LoggedRun]:
    labels = np.asarray(log.row_labels)[losses.rows]
    numbers = np.unique(labels)[:MAX_RUNS]
    first_steps = {losses.steps[labels == number].min() for number in numbers}
    if len(first_steps) == len(numbers):  # one run, which may have had another name after each restart
        return _runs_in_sequence(log, losses, None)
    return [run for number in numbers for run in _runs_in_sequence(log, losses.take(labels == number), int(number))]


def _runs_in_sequence(log: Log, losses: Series, label: int | None) -> list[LoggedRun]:
    steps = losses.steps
    if ((np.diff(steps) == 0) & (np.abs(np.diff(losses.values)) > 0)).sum() > max(len(steps) / 3, 2):
        raise InputError(
            f"{log.path} has several losses at most steps, as from several runs or processes. "
            "Keep the rows of one, or name another --step-column."
        )
    starts = np.flatnonzero(np.diff(steps) < 0) + 1
    if len(starts) > 1 and len(starts) > len(steps) / 10 and len(np.unique(steps)) > len(steps) / 1.5:
        return [LoggedRun(losses, label)]  # it is merely out of order
    if len(starts) > MAX_RUNS:
        raise InputError(f"The steps in {log.path} go back over {MAX_RUNS} times. Name another --step-column.")

    runs, first = [LoggedRun(losses, label)], 0
    for start, end in itertools.pairwise([*starts, len(steps)]):
        before, after = losses.take(slice(first, start)), losses.take(slice(start, end))
        if not _goes_on_from(before, after):
            runs[-1].losses, first = before, start
            runs.append(LoggedRun(losses.take(slice(start, None)), label))
        elif len(after.steps) > 2 and ((before.steps >= after.steps[0]) & (before.steps <= after.steps[-1])).any():
            runs[-1].restarts.append((int(after.rows[0]), int(after.steps[0])))
    return runs


def _goes_on_from(before: Series, after: Series) -> bool:
    before, after = (series.take(np.isfinite(series.values)) for series in (before, after))
    if not before.steps.size or not after.steps.size:
        return True
    before = before.take(np.argsort(before.steps, kind="stable"))
    shared = after.take((after.steps >= before.steps[0]) & (after.steps <= before.steps[-1]))
    if after.steps[0] <= before.steps[0] and shared.steps.size:
        # Another seed from scratch is much like this one. Only the very same losses show the same run.
        return bool(np.allclose(shared.values, np.interp(shared.steps, before.steps, before.values), rtol=1e-4))

    meeting = shared.take(slice(3)) if shared.steps.size else after.take(slice(-3, None))
    at = int(np.searchsorted(before.steps, meeting.steps[0]))
    near = before.values[max(at - NEIGHBOURS, 0) : at + NEIGHBOURS]
    loss = float(np.median(meeting.values))
    return abs(loss - np.clip(loss, near.min(), near.max())) <= share_of_loss(2 * SPIKE_SHARE, loss)


def choose_run(log: Log, runs: list[LoggedRun], number: int | None) -> LoggedRun:
    if number is None and len(runs) == 1:
        return runs[0]
    if number is not None and 1 <= number <= len(runs):
        return runs[number - 1]
    names, lines = list(log.labels), []
    for i, run in enumerate(runs[:20], 1):
        rows, steps, values = run.losses
        name = "" if run.label is None else f"{names[run.label]}, "
        lines.append(
            f"  {i}: {name}from line {log.lines[rows[0]]:,}, steps {steps[0]:,} to {steps[-1]:,}, "
            f"loss {values[0]:.3f} to {values[-1]:.3f}"
        )
    problem = "holds several runs" if number is None else f"has no run {number}"
    raise InputError("\n".join([f"{log.path} {problem}. Choose one with --run, from 1 to {len(runs)}:", *lines]))


def part_of(run: LoggedRun, series: Series, log: Log, runs: list[LoggedRun]) -> Series:
    """A value that is logged between two runs goes with the one whose steps it fits."""
    if run.label is not None:
        series = series.take(np.asarray(log.row_labels)[series.rows] == run.label)
    in_sequence = [other for other in runs if other.label == run.label]
    for earlier, later in itertools.pairwise(in_sequence):
        if run is earlier or run is later:
            past_earlier = (series.rows > earlier.losses.rows[-1]) & (series.steps < earlier.losses.steps[-1])
            is_later = past_earlier | (series.rows >= later.losses.rows[0])
            series = series.take(is_later == (run is later))
    return run.latest(series)
