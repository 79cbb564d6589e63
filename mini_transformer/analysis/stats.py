"""Paired differences against a baseline, and what may be concluded from them."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import optimize, stats

ALPHA, POWER = 0.05, 0.8
MOST_SEEDS = 1000
Losses = dict[int, float | None]  # by seed; None for a run that diverged


@dataclass
class Difference:
    """Variant minus baseline, over the seeds on which both finished."""

    pairs: int = 0
    diff: float | None = None
    ci_low: float | None = None
    ci_high: float | None = None
    p: float | None = None
    p_holm: float | None = None
    verdict: str = "no verdict"
    detectable: float | None = None  # the smallest true difference that this comparison finds with 80% power
    seeds_needed: int | None = None  # to find a true difference as large as `diff`; None past MOST_SEEDS


def holm(p_values: Sequence[float]) -> list[float]:
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(np.array(p_values)[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)[np.argsort(order)].tolist()


@cache
def detectable_effect(pairs: int, alpha: float) -> float:
    """In standard deviations of the paired difference, for a two-sided t-test."""
    critical = stats.t.isf(alpha / 2, pairs - 1)

    def surplus_power(shift: float) -> float:
        return stats.nct.sf(critical, pairs - 1, shift) + stats.nct.sf(critical, pairs - 1, -shift) - POWER

    return optimize.brentq(surplus_power, 0, 2 * critical + 2) / math.sqrt(pairs)


def compare(baseline: Losses, arms: dict[str, Losses]) -> dict[str, Difference]:
    """The arms are one family: the chance of any wrong `better` or `worse` among them is at most ALPHA."""
    alpha = ALPHA / max(len(arms), 1)  # the strictest level that Holm's procedure can ask of an arm
    differences = {name: _paired(baseline, losses, alpha) for name, losses in arms.items()}
    adjusted = holm([1.0 if d.p is None else d.p for d in differences.values()])
    for (name, d), p_holm in zip(differences.items(), adjusted):
        if d.p is None or d.diff is None:
            continue
        d.p_holm, d.verdict = p_holm, "inconclusive"
        winner, loser = (arms[name], baseline) if d.diff < 0 else (baseline, arms[name])
        # No arm wins on the seeds that it survived.
        survivor = any(loss is None and loser.get(seed) is not None for seed, loss in winner.items())
        if p_holm < ALPHA and not survivor:
            d.verdict = "better" if d.diff < 0 else "worse"
        if p_holm < ALPHA:
            d.seeds_needed = None
    return differences


def _paired(baseline: Losses, losses: Losses, alpha: float) -> Difference:
    gaps = [x - base for seed, x in losses.items() if x is not None and (base := baseline.get(seed)) is not None]
    if len(gaps) < 2:
        return Difference(len(gaps), gaps[0] if gaps else None)
    mean, sd = float(np.mean(gaps)), float(np.std(gaps, ddof=1))
    if sd < 1e-12:  # twin arms, or runs with no randomness between them: there is nothing to test
        return Difference(len(gaps), mean, mean, mean, p=1.0 if abs(mean) < 1e-12 else 0.0)
    error, t = sd / math.sqrt(len(gaps)), stats.t
    reach = float(t.isf(ALPHA / 2, len(gaps) - 1)) * error
    counts = range(len(gaps) + 1, MOST_SEEDS + 1)
    enough = bisect_left(counts, True, key=lambda n: detectable_effect(n, alpha) * sd <= abs(mean))
    return Difference(
        pairs=len(gaps),
        diff=mean,
        ci_low=mean - reach,
        ci_high=mean + reach,
        p=float(2 * t.sf(abs(mean) / error, len(gaps) - 1)),
        detectable=detectable_effect(len(gaps), alpha) * sd,
        seeds_needed=counts[enough] if enough < len(counts) else None,
    )


def lr_sensitivity(losses: Sequence[float | None], initial: float) -> float:
    """Wortsman et al.'s: the mean over LRs of how far the loss, capped at the untrained model's, is from the best."""
    capped = np.minimum([initial if loss is None else loss for loss in losses], initial)
    return float(capped.mean() - capped.min())
