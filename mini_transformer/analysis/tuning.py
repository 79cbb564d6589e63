"""Choosing a learning rate from a few runs, and what that choice may have cost. docs/statistics.md has the method.

LRs are measured in doublings. An arm's *regret* is its loss at the chosen LR minus its loss at the best one.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Curve = dict[float, float]  # validation loss by LR; inf for a run that diverged

CLIFF = 4  # a loss is over a cliff if it rises this many times as far as any at a lower LR
MISFIT = 0.1  # a real curve may miss a candidate by this share of a run's height above the best
# The candidate curves are two half-parabolas, of which the one above the best LR is so many times as steep.
# Each steepness has a weight before any run is seen: most curves are symmetric, or flatter above.
STEEPNESSES = {1 / 16: 1, 1 / 4: 2, 1 / 2: 2, 1: 5, 2: 1, 4: 0.5, 16: 0.5}
# A few candidates have straight sides instead, since three runs cannot tell a sharp minimum from a round one.
POWERS = {2: 1, 1: 0.05}
SCALES = np.geomspace(0.01, 16, 24)  # as multiples of the rise that was seen beside the best run


class Regret(NamedTuple):
    mean: float = 0.0
    variance: float = 0.0


def best_lr(curve: Curve) -> float:
    """Of those tried. The lower LR wins a tie, as when all diverged."""
    return min(curve, key=lambda lr: (curve[lr], lr))


def beyond_edge(curve: Curve) -> float | None:
    """If the best LR is at an edge of those tried, the one a step beyond it."""
    lrs, best = sorted(curve), best_lr(curve)
    if best == lrs[0]:
        return rounded(best * best / lrs[1])
    if best == lrs[-1]:
        return rounded(best * best / lrs[-2])
    return None


def next_lr(curve: Curve) -> float | None:
    """A further LR that the fit needs: beyond an edge, a third point below a cliff, or one nearer to the cliff."""
    if lr := beyond_edge(curve):
        return lr
    below, cliff = _split_at_cliff(curve)
    if cliff is None:
        return None
    lrs = sorted(below)
    further_down = rounded(lrs[0] * lrs[0] / sorted(curve)[1]) if len(lrs) < 3 else None
    if further_down and math.isfinite(curve[cliff]):  # two points cannot tell a cliff from a parabola
        return further_down
    if fitted_lr(curve) == lrs[-1] and cliff / lrs[-1] > 1.5:
        return rounded(math.sqrt(cliff * lrs[-1]))
    return further_down


def fitted_lr(curve: Curve) -> float:
    """The vertex of the parabola through the best run and its neighbours. It stays among the LRs that trained well."""
    below, _ = _split_at_cliff(curve)
    lrs, best = sorted(below), best_lr(curve)
    if len(lrs) < 3:
        return best
    first = min(max(lrs.index(best) - 1, 0), len(lrs) - 3)
    near = lrs[first : first + 3]
    curvature, slope, _ = np.polyfit(np.log2(np.divide(near, best)), [below[lr] - below[best] for lr in near], 2)
    if curvature <= 0:
        return best
    vertex = -slope / (2 * curvature)
    if not math.log2(near[0] / best) < vertex < math.log2(near[-1] / best):
        return best
    return rounded(best * 2**vertex)


def rounded(lr: float) -> float:
    return float(f"{lr:.3g}")


def _split_at_cliff(curve: Curve) -> tuple[Curve, float | None]:
    """The finished runs below a cliff, and the first LR that is over it. A diverged run is over a cliff."""
    best = best_lr(curve)
    below = {lr: loss for lr, loss in curve.items() if lr <= best and math.isfinite(loss)}
    for lr in sorted(lr for lr in curve if lr > best):
        highest_so_far = max(below.values(), default=curve[best]) - curve[best]
        limit = CLIFF if len(below) > 2 else 2 * CLIFF  # one rise alone may be small because the best lies within it
        too_steep = len(below) > 1 and curve[lr] - curve[best] > limit * highest_so_far
        if too_steep or math.isinf(curve[lr]):
            return below, lr
        below[lr] = curve[lr]
    return below, None


def lr_regret(curve: Curve, chosen: float, noise: float) -> Regret:
    """Averaged over many candidate curves, each weighted by how well it explains the runs. `noise` is a run's sd."""
    below, cliff = _split_at_cliff(curve)
    if not below or (len(set(below.values())) == 1 and not noise):  # nothing gives the curve a scale
        return Regret()
    best = best_lr(below)
    lrs = sorted(below, key=lambda lr: abs(math.log2(lr / best)))
    x, rise = np.log2(np.divide(lrs, best)), np.array([below[lr] - below[best] for lr in lrs])
    scales = SCALES * (rise[:3].max() + noise or rise.max())
    precision = 1 / (noise**2 + (MISFIT * rise) ** 2 + scales[0] ** 2)

    places = np.linspace(-1, 1, 31) * max(2, *abs(x[:2]))
    candidates = [
        (place, steepness, power, STEEPNESSES[steepness] * POWERS[power])
        for place, steepness, power in itertools.product(places, STEEPNESSES, POWERS)
    ]
    place, steepness, power, prior = np.array(candidates).T[..., None]

    def height(at: np.ndarray | float) -> np.ndarray:
        """Of each candidate at scale 1, as (candidates, LRs)."""
        return abs(at - place) ** power * np.where(at > place, steepness, 1)

    # Weighted squares of the misses, (candidates, scales), once each candidate has been moved up or down to fit.
    shape = height(x)
    shape, seen = shape - np.average(shape, 1, precision)[:, None], rise - np.average(rise, None, precision)
    misses = np.outer(shape**2 @ precision, scales**2) - 2 * np.outer(shape @ (precision * seen), scales)
    misses += seen**2 @ precision
    # If even the best parabola misses by more than the noise, the runs are noisier than was thought.
    excess = max(misses[power[:, 0] == 2].min(), 1)
    weight = prior * np.exp((misses.min() - misses) / 2 / excess)

    highest_usable = math.inf
    if cliff is not None:  # training is taken to be safe for a third of the way to it
        highest_usable = x.max() + math.log2(cliff / max(lrs)) / 3
    regrets = (height(math.log2(chosen / best)) - height(np.minimum(place, highest_usable))) * scales
    regrets = np.minimum(regrets, rise.max() + 3 * noise)  # two runs would otherwise allow any depth between them
    mean = float(np.average(regrets, weights=weight))
    return Regret(mean, float(np.average((regrets - mean) ** 2, weights=weight)))


def option_regret(losses: Sequence[float], noise: float) -> Regret:
    """Of keeping the option with the lowest validation loss, when each was seen with that noise."""
    finite = np.array([loss for loss in losses if math.isfinite(loss)])
    if len(finite) < 2:
        return Regret()
    true = finite + noise * np.random.default_rng(0).standard_normal((2000, len(finite)))
    regrets = true[:, finite.argmin()] - true.min(1)
    return Regret(float(regrets.mean()), float(regrets.var()))


def lr_sensitivity(losses: Sequence[float | None], initial: float) -> float:
    """Wortsman et al.'s: the mean over LRs of how far the loss, capped at the untrained model's, is from the best."""
    capped = np.minimum([initial if loss is None else loss for loss in losses], initial)
    return float(capped.mean() - capped.min())
