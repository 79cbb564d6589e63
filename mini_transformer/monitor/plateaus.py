"""Plateaus and slow rises: stretches where the loss, with confidence, falls by less than a stated rate, or climbs.

A healthy loss falls by a similar amount each time the step count doubles, so a rate is in nats for each doubling. It
is never taken across a spike. A stretch is a plateau if its rate is under RATE with about 99% confidence, is under half
that of the doubling before or under SLOWEST_RATE, and is clearly slower than a healthy run's would be. Validation loss
must not be falling faster than RATE. A rise climbs at twice RATE.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from mini_transformer.storage.records import Event

RATE = 0.03  # nats for each doubling of the step count
SLOWEST_RATE = 0.005
BIN_GROWTH, BIN_ROWS = 1.02, 4  # rows are averaged in bins, whose means are nearly normal and independent
MIN_BINS, MIN_SPAN, SMOOTHED_BINS = 12, math.log2(1.25), 9
Z, SLOWING_Z = 2.5, 5.0
POWER_LAW_SLOWING = 0.8  # the factor by which a healthy rate shrinks in a doubling
RISE_Z, RISE_ROWS = 4.0, 200  # fewer rows of correlated noise can look like a climb
SCHEDULE_END = 0.2  # of the peak learning rate


@dataclass
class PlateauDetector:
    events: list[Event] = field(default_factory=list)
    bins: list[list[float]] = field(default_factory=list)  # [first step, rows, mean log2(step), mean loss, mean lr]
    filling: list[float] = field(default_factory=list)  # the same, with sums
    since: int = 0  # the first bin that a plateau may include
    open_at: int | None = None  # the first bin of the plateau or rise in progress
    peak_lr: float = 0.0
    validation: list[list[float]] = field(default_factory=list)  # [step, loss] of the latest evaluations

    def update(self, step: int, loss: float, lr: float | None) -> list[Event]:
        self.peak_lr = max(self.peak_lr, lr or 0.0)
        first, rows, x, y, rate = self.filling or (step, 0, 0.0, 0.0, 0.0)
        self.filling = [first, rows + 1, x + math.log2(max(step, 0) + 1), y + loss, rate + (lr or 0.0)]
        if rows + 1 < BIN_ROWS or step < first * BIN_GROWTH:
            return []
        self.bins.append([first, rows + 1, *(total / (rows + 1) for total in self.filling[2:])])
        self.filling = []
        if was_open := self.open_at is not None:
            self._follow()
        if len(self.bins) - self.since < MIN_BINS:
            return []
        return self._rise(step) or ([] if was_open else self._search(step, known_lr=lr is not None))

    def validate(self, step: int, loss: float) -> None:
        """Training loss can stand still while the model learns, as when the text gets harder."""
        self.validation = [*self.validation[-255:], [step, loss]]
        if (
            self.open_at is not None
            and self.events[-1]["kind"] == "plateau"
            and self._still_learning(self.events[-1]["step"])
        ):
            self.events.pop()
            self.open_at = None

    def _still_learning(self, since: float) -> bool:
        points = np.array([point for point in self.validation if point[0] >= since])
        if len(points) < 2:
            return False
        rate, error = _fits(np.ones(len(points)), np.log2(points[:, 0] + 1), points[:, 1])
        return rate[0] - error[0] > RATE

    def _rise(self, step: int) -> list[Event]:
        if self.open_at is not None and self.events[-1]["kind"] == "rise":
            return []
        first, rows, x, y, _ = np.array(self.bins[self.since :]).T
        rate, error = _fits(rows, x, y, least_variance=_row_variance(rows, y))
        count = np.arange(len(rate), 0, -1)
        long = (count >= MIN_BINS) & (x[-1] - x >= MIN_SPAN) & (np.cumsum(rows[::-1])[::-1] >= RISE_ROWS)
        least = np.where(long, -rate - RISE_Z * (1 + 2 / count) * error, -np.inf)
        if least[i := int(np.argmax(least))] <= SLOWEST_RATE or -rate[i] <= 2 * RATE:
            return []
        if self.open_at is not None:
            self.events[-1]["end_step"] = max(int(first[i]), self.events[-1]["step"])
        self.open_at = self.since + i
        self.events.append(
            Event(
                kind="rise", step=int(first[i]), end_step=None, called_at=step, level=float(y[i]), rate=float(rate[i])
            )
        )
        return self.events[-1:]

    def interrupt(self, step: int) -> None:
        """A spike began at `step`. What it undid is no plateau, so the search starts afresh after it."""
        if self.open_at is not None:
            if self.events[-1]["called_at"] >= step:
                self.events.pop()  # the foot of a slow climb, taken for level ground
            else:
                self.events[-1]["end_step"] = step
        self.since, self.open_at, self.filling = len(self.bins), None, []

    def _search(self, step: int, known_lr: bool) -> list[Event]:
        first, rows, x, y, lr = np.array(self.bins).T
        rate, error = (column[self.since :] for column in _fits(rows, x, y))
        count = np.arange(len(rate), 0, -1)
        ceiling = rate + Z * (1 + 2 / count) * error  # about Student's t
        span, earlier = x[-1] - x[self.since :], _rate_before(x, y)[self.since :]
        # A power law slows down gently. A plateau is at most half as fast as the stretch before, and clearly slower.
        half = np.where(np.isnan(earlier), RATE, earlier / 2)
        limit = np.clip(half * POWER_LAW_SLOWING ** np.maximum(span - 1, 0), SLOWEST_RATE, RATE)
        # Many stretches are tried, and one of them may look slow by chance.
        row_variance = _variance_about_trend(rows, y)
        bin_variance = row_variance / rows[self.since :]
        wary_error = _fits(rows, x, y, least_variance=row_variance)[1][self.since :]
        slowing_error = np.sqrt(wary_error**2 + 2 * bin_variance / SMOOTHED_BINS)
        if_healthy = earlier * POWER_LAW_SLOWING ** ((1 + span) / 2)
        slower = np.isnan(earlier) | (if_healthy - rate > SLOWING_Z * slowing_error)
        slower |= rate + SLOWING_Z * wary_error < SLOWEST_RATE
        flat = (ceiling < limit) & slower & (rate > -2 * RATE) & (count >= MIN_BINS) & (span >= MIN_SPAN)
        if not flat.any():
            return []
        i = int(np.argmin(np.where(flat, ceiling, np.inf)))
        if self._still_learning(first[at := self.since + i]):
            return []
        self.open_at = at
        cause = "schedule" if np.average(lr[at:], weights=rows[at:]) < SCHEDULE_END * self.peak_lr else "stall"
        event: Event = {"kind": "plateau", "step": int(first[at]), "end_step": None, "called_at": step}
        event |= {"level": float(np.average(y[at:], weights=rows[at:])), "rate": float(rate[i])}
        event |= {
            "rate_at_most": float(ceiling[i]),
            "rate_limit": float(limit[i]),
            "cause": cause if known_lr else None,
        }
        self.events.append(event)
        return [event]

    def _follow(self) -> None:
        """Ends the plateau once the latest bins lie clearly below it."""
        first, rows, _, y, _ = np.array(self.bins[self.open_at :]).T
        level = np.average(y[:-3], weights=rows[:-3])
        row_variance = np.mean(rows[:-3] * (y[:-3] - level) ** 2)
        error = math.sqrt(row_variance * (1 / rows[-3:].sum() + 1 / rows[:-3].sum()))
        if level - np.average(y[-3:], weights=rows[-3:]) > max(5 * error, RATE):
            self.events[-1]["end_step"] = int(first[-3])
            self.since, self.open_at = len(self.bins) - 3, None


def _row_variance(rows: np.ndarray, y: np.ndarray) -> float:
    """Estimates a row's noise from the jumps between many bins, since a dozen can lie on a line by chance."""
    jumps = np.diff(y) / np.sqrt(1 / rows[1:] + 1 / rows[:-1])
    return float(np.mean(jumps[-48:] ** 2))


def _variance_about_trend(rows: np.ndarray, y: np.ndarray) -> float:
    """The same from second differences in the later half, so that the fall of a short run does not count as noise."""
    bends = np.diff(y, 2) / np.sqrt(1 / rows[2:] + 4 / rows[1:-1] + 1 / rows[:-2])
    return float(np.mean(bends[len(bends) // 2 :][-64:] ** 2))


def _rate_before(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Returns each bin's rate of fall over the doubling before it, or NaN where too little came before."""
    before = np.maximum(x - 1, x[0])
    padded = np.pad(y, SMOOTHED_BINS // 2, mode="reflect", reflect_type="odd")
    smooth = np.convolve(padded, np.full(SMOOTHED_BINS, 1 / SMOOTHED_BINS), "valid")
    rate = (np.interp(before, x, smooth) - smooth) / np.maximum(x - before, 1e-9)
    return np.where(x - before < MIN_SPAN, np.nan, rate)


def _fits(
    weight: np.ndarray, x: np.ndarray, y: np.ndarray, least_variance: float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """Fits a line from each bin to the last. Returns the rate at which y falls with x, and its standard error."""
    x, y = x - x[-1], y - y[-1]
    terms = weight * np.array([np.ones_like(x), x, y, x * x, x * y, y * y])
    n, sx, sy, sxx, sxy, syy = np.cumsum(terms[:, ::-1], 1)[:, ::-1]
    spread = np.maximum(sxx - sx * sx / n, 1e-12)
    slope = (sxy - sx * sy / n) / spread
    residual = np.maximum(syy - sy * sy / n - slope * slope * spread, 0)
    variance = residual / np.maximum(np.arange(len(x), 0, -1) - 2, 1)
    return -slope, np.sqrt(np.maximum(variance, least_variance) / spread)
