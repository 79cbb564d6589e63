"""The runs in a log, and their restarts. A restart goes on near the loss that its step had before.

When the steps go back, the loss decides what happened. If it is near the loss that the step had before, the run was
restarted, and the abandoned rows do not count. Otherwise another run has begun. From the first step, only the very same
losses count as a restart, since two seeds are much alike.
"""

import itertools
from dataclasses import dataclass, field

import numpy as np

from mini_transformer.diagnostics.columns import Log, Series
from mini_transformer.diagnostics.spikes import SPIKE_SHARE, share_of_loss
from mini_transformer.errors import InputError

MAX_RUNS = 200  # restarts included
NEIGHBOURS = 5  # the rows to either side of a step that say what its loss was


@dataclass
class LoggedRun:
    losses: Series
    label: int | None = None  # if a column names the run: its number in `Log.labels`
    restarts: list[tuple[int, int]] = field(default_factory=list)  # the row and step at which each attempt begins

    def latest(self, series: Series) -> Series:
        """In the order of steps, without what a restart abandoned. A step logged again keeps its later value."""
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
