"""A study's scores, each against the baseline's. Only the metric has a verdict."""

from dataclasses import dataclass

from mini_transformer.analysis.compare import compare_by_seed
from mini_transformer.analysis.judged import JudgedStudy
from mini_transformer.analysis.summary import mean_and_sd
from mini_transformer.storage.records import Score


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
