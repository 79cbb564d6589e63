"""Rows that are derived from a study's verdicts: its ladder, its pairs, its scores and what its arms learned."""

import math
from dataclasses import asdict, dataclass
from typing import NamedTuple

import numpy as np

from mini_transformer.report.arms import StoredArm, mean_and_sd
from mini_transformer.report.judged import JudgedStudy
from mini_transformer.stats.compare import compare_by_seed
from mini_transformer.stats.scaling import BaselineCurve, Interval, fit_curve
from mini_transformer.stats.verdicts import ALPHA, NO_VERDICT, Difference, change_in_gap, t_test
from mini_transformer.storage.records import Score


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


def _time_error(arm: StoredArm) -> float:
    logs = np.log([trial.speed for trial in arm.finished or [arm.example]])
    return float(logs.std(ddof=1) / math.sqrt(len(logs))) if len(logs) > 1 else 0.0


def _columns(name: str, interval: Interval | None) -> dict[str, float | None]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), interval or (None, None, None)))


class Ladder:
    def __init__(self, study: JudgedStudy) -> None:
        self.study, self.bases = study, [base for base in study.baselines.values() if base.finished]
        losses = [[loss for loss in base.losses.values() if loss is not None] for base in self.bases]
        self.in_flops = BaselineCurve([training_flops(base) for base in self.bases], losses)
        self.in_time = BaselineCurve([base.tokens / base.speed for base in self.bases], losses)
        self.places = {base.cell: i for i, base in enumerate(self.bases)}
        self.rungs = {label: [self._rung(arm) for arm in arms] for label, arms in study.by_label.items()}
        self.trends = {label: self._trend(arms) for label, arms in study.by_label.items()}

    def _trend(self, arms: list[StoredArm]) -> tuple[str, Interval] | None:
        arms = [arm for arm in arms if arm.cell in self.places and not arm.difference.reason]
        return self.in_flops.trend({self.places[arm.cell]: (training_flops(arm), arm.difference) for arm in arms})

    def _rung(self, arm: StoredArm) -> Rung:
        row, place, seconds = arm.difference, self.places.get(arm.cell), arm.tokens / arm.speed
        in_flops = in_time = None
        if row.verdict == "baseline":
            in_flops = Interval(1.0, 1.0, 1.0) if self.in_flops.falls else None
            in_time = Interval(1.0, 1.0, 1.0) if self.in_time.falls else None
        elif place is not None and row.verdict != NO_VERDICT:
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
        """Predicts the baseline's loss."""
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


@dataclass
class Pair:
    variant: str  # this and the next are labels, without the cell
    against: str
    cell: str
    gap: Difference
    change: tuple[float, float, float] | None = None  # in a check, its gap minus the main cell's, with the interval

    @property
    def differs_from_main(self) -> bool:
        return self.change is not None and not self.change[1] <= 0 <= self.change[2]

    @property
    def row(self) -> dict[str, object]:
        figures = {key: getattr(self.gap, key) for key in ("diff", "low", "high", "verdict", "pairs", "reason")}
        return {"variant": self.variant, "against": self.against, "cell": self.cell, **figures}

    @property
    def check_row(self) -> dict[str, object]:
        return self.row | dict(zip(("change", "change_low", "change_high"), self.change or (None,) * 3))


def compared_pairs(study: JudgedStudy) -> dict[tuple[str, str], list[Pair]]:
    """Groups the compared pairs of all cells by their two labels."""
    found: dict[tuple[str, str], list[Pair]] = {}
    for (name, other), gap in study.gaps.items():
        arm, against = study.record.place(name), study.record.place(other)
        found.setdefault((arm.label, against.label), []).append(Pair(arm.label, against.label, arm.cell, gap))
    for main, *checks in found.values():
        for check in checks if main.cell == study.main_cell else []:
            check.change = change_in_gap(check.gap, main.gap, len(checks))
    return found


@dataclass
class ScoreRow:
    """A row of scores.csv."""

    variant: str
    cell: str
    score: str
    mean: float | None
    diff: float | None
    low: float | None
    high: float | None
    verdict: str
    paired_mean: float | None  # this and the next are over the very seeds of `diff`
    baseline_mean: float | None


def score_rows(study: JudgedStudy) -> list[ScoreRow]:
    scores = [*study.record.scores, Score()] if not study.record.metric.is_loss else study.record.scores
    return [row for score in scores for cell in study.baselines for row in _in_cell(study, score, cell)]


def _in_cell(study: JudgedStudy, score: Score, cell: str) -> list[ScoreRow]:
    arms, base = study.in_cell(cell), study.baselines[cell]
    values = {arm.name: arm.values(score) for arm in arms}
    secondary = compare_by_seed(values, base.name, None, True, score.higher_is_better, score.is_count)
    rows = []
    for arm in arms:
        found, verdict = arm.difference, arm.difference.verdict
        if score != study.record.metric and arm is not base:
            found, verdict = secondary[arm.name], "secondary"
        mean, _ = mean_and_sd(values[arm.name])
        gap = found.diff, found.low, found.high
        rows.append(ScoreRow(arm.name, cell, score.name, mean, *gap, verdict, found.mean, found.baseline_mean))
    return rows


class BucketGap(NamedTuple):
    name: str
    tokens: int
    diff: float
    reach: float  # half the width of a plain 95% interval


def gaps_by_token(arm: StoredArm, base: StoredArm, kind: str) -> list[BucketGap]:
    """`kind` is `frequency` or `position`. Weighted by their tokens, the gaps average to the arm's whole gap."""
    stage = "replicate" if arm.difference.first else "confirm"
    ours, theirs = (
        {trial.seed: trial.folder.details["by_token"][kind] for trial in one.stage(stage) if trial.folder.details}
        for one in (arm, base)
    )
    seeds = sorted(ours.keys() & theirs.keys())[: arm.difference.pairs]
    if len(seeds) < 2 or arm.config.model.context != base.config.model.context:
        return []
    gaps = np.array([[a["loss"] - b["loss"] for a, b in zip(ours[seed], theirs[seed])] for seed in seeds])
    errors = gaps.std(0, ddof=1) / math.sqrt(len(seeds))
    return [
        BucketGap(bucket["name"], bucket["tokens"], float(mean), t_test(mean, error, len(seeds) - 1, ALPHA)[0])
        for bucket, mean, error in zip(ours[seeds[0]], gaps.mean(0), errors)
    ]


def learned_rows(study: JudgedStudy) -> list[dict[str, object]]:
    """The rows of learned.csv: each scalar or vector of each confirming run, at its start and at its end."""
    return [
        {"variant": arm.name, "seed": trial.seed, "tensor": name, "size": end["size"]}
        | {f"start_{key}": value for key, value in details["start"][name].items() if key != "size"}
        | {f"end_{key}": value for key, value in end.items() if key != "size"}
        for arm in study.arms
        for trial in arm.finished
        if (details := trial.folder.details)
        for name, end in details["end"].items()
    ]
