"""What a gap in loss is worth in compute, and whether that changes with size. docs/studies.md has the method."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from mini_transformer.stats.verdicts import ALPHA, Difference

DRAWS = 2000
HOLDS_WITHIN = 0.05  # a multiplier holds if it moves by less than this over the ladder, or by less than half its gain


class Interval(NamedTuple):
    value: float | None
    low: float
    high: float


@dataclass
class PowerLaw:
    """loss = floor + a * compute ** -exponent, written so that it stays smooth where the exponent is near 0.

    Each field has a row for each of several fits.
    """

    unit: float  # the compute at which the loss is `level`
    level: np.ndarray
    slope: np.ndarray  # against log compute, at `unit`
    exponent: np.ndarray

    def loss(self, compute: float | np.ndarray) -> np.ndarray:
        return self.level + self.slope * special.boxcox(compute / self.unit, -self.exponent)

    def compute_for(self, compute: float, gap: float | np.ndarray) -> np.ndarray:
        """Where the loss is `gap` above that at `compute`: 0 or inf if the curve never gets there."""
        place = special.boxcox(compute / self.unit, -self.exponent) + gap / np.minimum(self.slope, -1e-12)
        found = self.unit * special.inv_boxcox(place, -self.exponent)
        return np.where(np.isnan(found), np.where(place > 0, np.inf, 0.0), found)


def fit_curve(compute: Sequence[float], losses: Sequence[float] | np.ndarray) -> PowerLaw:
    """Fits each row of `losses` by least squares. Two points cannot tell the exponent, and get a usual one."""
    unit, y = float(np.exp(np.log(compute).mean())), np.atleast_2d(losses)[:, None]
    start, reach = (0.25, 0.75) if len(compute) > 2 else (0.1, 0.0)
    exponent = np.full((len(y), 1), start)
    for _ in range(6):  # the best of 9 exponents, then of 9 around that one
        tried = exponent + np.linspace(-reach, reach, 9)
        x = special.boxcox(np.divide(compute, unit), -tried[..., None])  # (fits, exponents, points)
        centred = x - x.mean(-1, keepdims=True)
        slope = (centred * y).sum(-1) / (centred**2).sum(-1)
        best = (y - slope[..., None] * centred).var(-1).argmin(1)[:, None]
        exponent, reach = np.take_along_axis(tried, best, 1), reach / 4
    level = y.mean(-1) - slope * x.mean(-1)
    return PowerLaw(unit, np.take_along_axis(level, best, 1), np.take_along_axis(slope, best, 1), exponent)


def _t_draws(df: float, stream: int) -> np.ndarray:
    """Evenly spaced quantiles in a fixed, shuffled order, so that a report is the same each time."""
    return np.random.default_rng(stream).permutation(special.stdtrit(df, (np.arange(DRAWS) + 0.5) / DRAWS))[:, None]


class BaselineCurve:
    """The baseline's loss against its cost, from its losses by seed on each rung."""

    def __init__(self, costs: Sequence[float], losses: Sequence[Sequence[float]]) -> None:
        self.costs, self.means = list(costs), np.array([np.mean(rung) for rung in losses])
        counts = np.array([len(rung) for rung in losses])
        df = max(int((counts - 1).sum()), 1)
        pooled = sum(np.var(rung) * len(rung) for rung in losses) / df
        errors = np.sqrt(np.array([np.var(rung, ddof=1) if len(rung) > 1 else pooled for rung in losses]) / counts)
        clear = -special.stdtrit(df, ALPHA) * np.hypot(errors[1:], errors[:-1])
        self.falls = len(costs) > 1 and bool((-np.diff(self.means) > clear).all() and (np.diff(costs) > 0).all())
        if self.falls:
            self.curve = fit_curve(costs, self.means)
            misfit = math.sqrt(((self.curve.loss(np.array(costs)) - self.means) ** 2).sum() / max(len(costs) - 3, 1))
            noise = np.hstack([_t_draws(df, rung) for rung in range(len(costs))]) * np.maximum(errors, misfit)
            self.draws = fit_curve(costs, self.means + noise)
            self.least, self.most = costs[0] ** 2 / costs[1], costs[-1] ** 2 / costs[-2]  # one rung past the data

    def multiplier(self, rung: int, cost: float, difference: Difference, cost_error: float = 0.0) -> Interval | None:
        """The cost at which the baseline would reach an arm's loss, over the arm's `cost`.

        More than a rung past the data there is no value, and an interval is open: 0 or inf.
        """
        if not self.falls or difference.diff is None or difference.low is None or difference.high is None:
            return None
        gaps = difference.diff + difference.error * _t_draws(max(difference.df, 1), 100)
        log_cost_noise = cost_error * _t_draws(max(difference.df, 1), 101)
        cost_noise = np.exp(log_cost_noise.clip(-100, 100))  # with two seeds, the tails would overflow
        needed = self.draws.compute_for(self.costs[rung], gaps) * cost_noise
        low, high = np.quantile(needed, [difference.level / 2, 1 - difference.level / 2], method="inverted_cdf")
        low = 0.0 if low < self.least or difference.high == math.inf else min(low, self.most)
        high = math.inf if high > self.most or difference.low == -math.inf else max(high, self.least)
        value = self.curve.compute_for(self.costs[rung], difference.diff).item()
        return Interval(
            value / cost if self.least <= value <= self.most else None, float(low / cost), float(high / cost)
        )

    def trend(self, rungs: dict[int, tuple[float, Difference]]) -> tuple[str, Interval] | None:
        """Returns a word for an arm's trend, and the factor by which its multiplier grows with tenfold compute."""
        found = {rung: self.multiplier(rung, *arm) for rung, arm in rungs.items()}
        values = {rung: interval.value for rung, interval in found.items() if interval and interval.value}
        if len(values) < 2:
            return None
        decades = np.log10([self.costs[rung] for rung in values])
        weights = (decades - decades.mean()) / decades.var() / len(decades)  # those of a least-squares slope
        costs, differences = zip(*(rungs[rung] for rung in values))
        logs = np.log(list(values.values()))
        # A gap's noise is turned into compute where a constant multiplier would put the arm, since that is on trial.
        places = np.array(costs) * np.exp(logs.mean()) / self.curve.unit
        leverage = (weights / (self.curve.slope * places**-self.curve.exponent)[0]) ** 2
        variances = leverage * np.array([difference.error for difference in differences]) ** 2
        draws = np.hstack([self.draws.compute_for(self.costs[rung], rungs[rung][1].diff or 0.0) for rung in values])
        variance = variances.sum() + (np.log(draws.clip(self.least, self.most)) @ weights).var()
        # Welch's degrees of freedom, and no more than equal noise would give: few seeds can understate one rung's.
        dfs = np.array([max(difference.df, 1) for difference in differences])
        df = min(parts.sum() ** 2 / (parts**2 / dfs).sum() for parts in (variances + 1e-30, leverage))
        level = min(difference.level for _, difference in rungs.values())
        slope, reach = float(weights @ logs), -float(special.stdtrit(df, level / 2)) * math.sqrt(variance)
        word = "unclear"
        if abs(slope) > reach:
            word = "grows" if slope > 0 else "fades"
        elif (abs(slope) + reach) * np.ptp(decades) <= max(HOLDS_WITHIN, abs(logs.mean()) / 2):
            word = "holds"
        return word, Interval(*(float(np.exp(min(end, 700))) for end in (slope, slope - reach, slope + reach)))
