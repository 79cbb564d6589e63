"""A loss curve and its events, from a run folder or from any trainer's log."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mini_transformer.diagnostics.columns import HELD_OUT, Log, Series, words
from mini_transformer.diagnostics.curve import Curve
from mini_transformer.diagnostics.log_files import read_records, records_by_pattern
from mini_transformer.diagnostics.log_runs import choose_run, find_runs, part_of
from mini_transformer.diagnostics.monitor import replay
from mini_transformer.errors import InputError
from mini_transformer.reading.table import column_key
from mini_transformer.reading.text import Encoding, given_encoding, suffix
from mini_transformer.storage.folder import RunFolder

MAX_BYTES, MAX_LOGS = 2**28, 50
LOG_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".log", ".out", ".txt")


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
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is past the limit of {MAX_BYTES >> 20} MB. Keep only its step and loss columns.")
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

    def of_this_run(names: list[str]) -> list[str]:
        """W&B's export has the run's name before each metric's."""
        return [name for name in names if name != loss and name.rpartition(" - ")[0] == loss.rpartition(" - ")[0]]

    held_out = [log.named(asked.val, "val")] if asked.val else of_this_run(log.candidates("val"))
    if len(held_out) == 1 and (val := beside(held_out[0])).steps.size:
        finite = np.isfinite(val.values)
        curve.val_steps, curve.val_loss = val.steps[finite], val.values[finite]
        used.append(f"validation loss from {held_out[0]}")
    rates = [log.named(asked.lr, "lr")] if asked.lr else log.candidates("lr", loss)
    if len(rates) == 1 and (rate := beside(rates[0])).steps.size:
        curve.lr = np.interp(train.steps, rate.steps, np.nan_to_num(rate.values))
        used.append(f"learning rate from {rates[0]}")

    curve.notes.append(f"Read {path}. Columns: {'; '.join(used)}.")
    unread = held_out or [name for name in log.names if HELD_OUT.intersection(words(name)) and name != loss]
    if len(held_out) != 1 and unread:
        curve.notes.append(
            f"Overfitting was not looked for. If {' or '.join(map(repr, unread[:10]))} is a validation loss, "
            "name it with --val-column."
        )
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


def _without_gaps(series: Series) -> Series:
    """Tools write NaN, inf or 0 for a step that was skipped. They mark a divergence only at the end."""
    real = np.isfinite(series.values) & (series.values != 0)
    return series.take(real | ~np.logical_or.accumulate(real[::-1])[::-1])
