"""A study whose cells are rungs: each arm's multiplier on each, and its trend."""

import math
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np

from mini_transformer.analysis.judged import JudgedStudy
from mini_transformer.analysis.outcomes import StoredArm
from mini_transformer.analysis.scaling import BaselineCurve, Interval, fit_curve


@dataclass
class Rung:
    """A row of ladder.csv."""

    variant: str
    d_model: int
    flops: int  # of training
    loss_mean: float | None
    diff: float | None
    low: float | None
    high: float | None
    multiplier: float | None
    multiplier_low: float | None
    multiplier_high: float | None
    seconds: float
    time_multiplier: float | None
    time_multiplier_low: float | None
    time_multiplier_high: float | None
    verdict: str


class Forecast(NamedTuple):
    """What the lower rungs say of the top one."""

    expected: float
    found: float


def training_flops(arm: StoredArm) -> int:
    return 3 * arm.flops_per_token * arm.tokens


def _seconds(arm: StoredArm) -> list[float]:
    """At each run's steady speed, so without the wait for a compiler."""
    return [arm.tokens / trial.result.tokens_per_second for trial in arm.finished or [arm.example]]


def _time_error(arm: StoredArm) -> float:
    logs = np.log(_seconds(arm))
    return float(logs.std(ddof=1) / math.sqrt(len(logs))) if len(logs) > 1 else 0.0


def _columns(name: str, interval: Interval | None) -> dict[str, float | None]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), interval or (None, None, None)))


class Ladder:
    def __init__(self, study: JudgedStudy) -> None:
        self.study, self.bases = study, [base for base in study.baselines.values() if base.finished]
        losses = [[loss for loss in base.losses.values() if loss is not None] for base in self.bases]
        self.in_flops = BaselineCurve([training_flops(base) for base in self.bases], losses)
        self.in_time = BaselineCurve([fmean(_seconds(base)) for base in self.bases], losses)
        self.places = {base.cell: i for i, base in enumerate(self.bases)}
        self.rungs = {label: [self._rung(arm) for arm in arms] for label, arms in study.by_label.items()}
        self.trends = {label: self._trend(arms) for label, arms in study.by_label.items()}

    def _trend(self, arms: list[StoredArm]) -> tuple[str, Interval] | None:
        arms = [arm for arm in arms if arm.cell in self.places and not arm.difference.reason]
        return self.in_flops.trend({self.places[arm.cell]: (training_flops(arm), arm.difference) for arm in arms})

    def _rung(self, arm: StoredArm) -> Rung:
        row, place, seconds = arm.difference, self.places.get(arm.cell), fmean(_seconds(arm))
        in_flops = in_time = None
        if row.verdict == "baseline":
            in_flops = Interval(1.0, 1.0, 1.0) if self.in_flops.falls else None
            in_time = Interval(1.0, 1.0, 1.0) if self.in_time.falls else None
        elif place is not None:
            in_flops = self.in_flops.multiplier(place, training_flops(arm), arm.difference)
            time_error = math.hypot(_time_error(arm), _time_error(self.bases[place]))
            in_time = self.in_time.multiplier(place, seconds, arm.difference, time_error)
        return Rung(
            variant=arm.label,
            d_model=self.study.baselines[arm.cell].config.model.d_model,
            flops=training_flops(arm),
            seconds=seconds,
            loss_mean=arm.row["loss_mean"],
            diff=row.diff,
            low=row.low,
            high=row.high,
            verdict=row.verdict,
            **_columns("multiplier", in_flops),
            **_columns("time_multiplier", in_time),
        )

    @property
    def rows(self) -> list[dict[str, object]]:
        return [asdict(rung) for rungs in self.rungs.values() for rung in rungs]

    @property
    def loss_forecast(self) -> Forecast | None:
        """Of the baseline's loss."""
        curve = self.in_flops
        if len(self.bases) < 4 or not curve.falls:
            return None
        return Forecast(fit_curve(curve.costs[:-1], curve.means[:-1]).loss(curve.costs[-1]).item(), curve.means[-1])

    def multiplier_forecast(self, label: str) -> Forecast | None:
        rungs = self.rungs[label]
        values = [rung.multiplier for rung in rungs if rung.multiplier]
        if len(values) < max(len(rungs), 4):
            return None
        sizes = np.log([rung.flops for rung in rungs])
        return Forecast(math.exp(np.polyval(np.polyfit(sizes[:-1], np.log(values[:-1]), 1), sizes[-1])), values[-1])
