"""The search for a learning rate, and what its choice may have cost. docs/statistics.md has the method.

LRs are measured in doublings. An arm's *regret* is its loss at the chosen LR minus its loss at the best one.
A curve of loss against an FFN's gain is fitted in the same way, and its regret is estimated in the same way.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

LossByLR = dict[float, float]  # validation loss by LR; inf for a run that diverged

BRACKET = 1.7  # a minimum is bracketed once there is a run within so many doublings on each side
LOOK_BELOW = 4  # doublings under the best LR. Above the real minimum, a curve can have a false one.
NEAR, NEAR_RUNS = 2.2, 5  # the fit uses the runs within so many doublings of the best, and wants so many
LEAST_RUNS = NEAR_RUNS + 1  # with the one well below
REFINE = 0.7  # doublings from the fitted LR, at which the last of those runs are made
TOO_CLOSE = 0.12  # doublings, within which a run would mostly repeat the luck of another
CLIFF = 8  # a loss is over a cliff if it rises this many times as steeply as on the other side of the best
ERRATIC = 0.25  # runs within a doubling of the best are erratic if they rise by this share of the rise far below it
LEVEL = 0.03  # a curve has levelled off if its best run leads by less than this share of its whole height

MISFIT = 0.1  # a real curve may miss a candidate by this share of a run's height above the best
# A candidate curve has two halves, of which the one above the best LR is so many times as steep.
# Each steepness has a weight before any run is seen: most curves are symmetric, or flatter above.
STEEPNESSES = {1 / 16: 1, 1 / 4: 2, 1 / 2: 2, 1: 5, 2: 1, 4: 0.5, 16: 0.5}
POWERS = {2: 1, 1: 0.2}  # the same for halves that are parabolas, and for the straight ones of a V
CANDIDATES = np.array(
    [
        (place, steepness, power, STEEPNESSES[steepness] * POWERS[power])
        for place, steepness, power in itertools.product(np.linspace(-1, 1, 41), STEEPNESSES, POWERS)
    ]
)
SCALES = np.geomspace(0.03, 8, 16)  # as multiples of the rise that was seen beside the best run


class Regret(NamedTuple):
    mean: float = 0.0
    variance: float = 0.0


def best_lr(curve: LossByLR) -> float:
    """Returns the best LR that was tried. The lower LR wins a tie, as when all diverged."""
    return min(curve, key=lambda lr: (curve[lr], lr))


def nearest_lr(curve: LossByLR, lr: float) -> float:
    """Returns the LR that was tried nearest to `lr`, among those that did not diverge."""
    return min(curve, key=lambda tried: (math.isinf(curve[tried]), doublings(tried, lr)))


def height(curve: LossByLR) -> float:
    """Returns the range of the losses that are finite."""
    losses = list(filter(math.isfinite, curve.values()))
    return max(losses) - min(losses) if losses else 0.0


def open_side(curve: LossByLR) -> str | None:
    """Returns `lowest` or `highest` if the best LR is at that edge of those tried."""
    return {max(curve): "highest", min(curve): "lowest"}.get(best_lr(curve)) if len(curve) > 1 else None


def next_gain(curve: LossByLR) -> float | None:
    """Returns the gain a step past the edge at which the loss is still falling, or None if there is no such edge.

    Unlike an LR's curve, a gain's may level off and never rise again.
    """
    if not open_side(curve):
        return None
    best = best_lr(curve)
    rises = {gain: loss - curve[best] for gain, loss in curve.items() if gain != best}
    if min(rises.values()) > LEVEL * height(curve):
        return rounded(best * best / min(rises, key=lambda gain: doublings(gain, best)))
    return None


def next_lrs(curve: LossByLR) -> list[float]:
    """The search brackets each minimum, looks well below the best, and then refines the fit. Empty when it is over."""
    best = best_lr(curve)
    lrs = list(_to_bracket(curve))
    if doublings(best, min(curve)) < LOOK_BELOW - 1:
        lrs.append(best / 2**LOOK_BELOW)
    lrs = lrs or _to_refine(curve) or list(_to_fill_in(curve))
    return [lr for lr in dict.fromkeys(map(rounded, lrs)) if lr not in curve]


def _to_bracket(curve: LossByLR) -> Iterator[float]:
    """A dip below the best run counts too, since its bottom may turn out to be lower."""
    lrs, best = sorted(curve), best_lr(curve)
    for lower, lr, higher in zip([None, *lrs], lrs, [*lrs[1:], None]):
        is_dip = lr < best and all(curve[lr] < curve[other] for other in (lower, higher) if other)
        if lr != best and not is_dip:
            continue
        for neighbour, step in (lower, 0.5), (higher, 2):
            if neighbour is None:
                yield lr * step
            elif doublings(lr, neighbour) > BRACKET:
                yield math.sqrt(lr * neighbour)


def _to_refine(curve: LossByLR) -> list[float]:
    """Picks an LR on each side of the fitted one, the less explored side first, at most halfway to a cliff."""
    best, fitted, (_, cliff) = best_lr(curve), fitted_lr(curve), _near_the_best(curve)
    missing = NEAR_RUNS - sum(doublings(lr, best) <= NEAR for lr in curve)
    sides = [fitted / 2**REFINE, min(fitted * 2**REFINE, math.sqrt(fitted * cliff))]
    sides = [lr if _room(lr, curve) > TOO_CLOSE else math.sqrt(lr * fitted) for lr in sides]
    return sorted(sides, key=lambda lr: -_room(lr, curve))[: max(missing, 0)]


def _to_fill_in(curve: LossByLR) -> Iterator[float]:
    """Runs past the best LR are erratic. If those by the best one look so, a wide gap below may hide the true best."""
    best, lrs = best_lr(curve), sorted(curve)
    rise = max(loss for lr, loss in curve.items() if doublings(lr, best) <= 1.1) - curve[best]
    for lower, higher in itertools.pairwise(lrs):
        if higher < best and doublings(lower, higher) > NEAR and rise > ERRATIC * (curve[lower] - curve[best]):
            yield math.sqrt(lower * higher)


def beside(curve: LossByLR, chosen: float) -> float | None:
    """The least explored LR within half a doubling of the chosen one. None once they are all too close to a run."""
    near = [rounded(chosen * 2**step) for step in np.linspace(-0.5, 0.5, 21)]
    untried = [lr for lr in near if min(curve) < lr < max(curve) and _room(lr, curve) > TOO_CLOSE]
    return max(untried, key=lambda lr: _room(lr, curve), default=None)


def _room(lr: float, curve: LossByLR) -> float:
    return min(doublings(lr, tried) for tried in curve)


def fitted_lr(curve: LossByLR) -> float:
    """The vertex of a parabola fitted to the runs near the best. It stays among the LRs that trained well."""
    best, (near, _) = best_lr(curve), _near_the_best(curve)
    if len(near) < 3:
        return best
    x = np.log2(np.divide(list(near), best))
    curvature, slope, _ = np.polyfit(x, [loss - near[best] for loss in near.values()], 2)
    if curvature <= 0 or not x.min() < (vertex := -slope / (2 * curvature)) < x.max():
        return best
    return rounded(best * 2**vertex)


def rounded(lr: float) -> float:
    return float(f"{lr:.3g}")


def doublings(first: float, second: float) -> float:
    return abs(math.log2(first / second))


def _near_the_best(curve: LossByLR) -> tuple[LossByLR, float]:
    """The runs that a fit can use, and the first LR that is over a cliff, or inf. A diverged run is over a cliff."""
    best = best_lr(curve)
    up_to_best = sorted(lr for lr in curve if lr <= best and math.isfinite(curve[lr]))

    def is_over_a_cliff(lr: float) -> bool:
        if math.isinf(curve[lr]) or len(up_to_best) < 2:
            return math.isinf(curve[lr])
        mirrored = math.log2(best) - max(doublings(lr, best), 1)
        loss_below = float(np.interp(mirrored, np.log2(up_to_best), [curve[lower] for lower in up_to_best]))
        return curve[lr] - curve[best] > CLIFF * (loss_below - curve[best])

    cliff = min((lr for lr in curve if lr > best and is_over_a_cliff(lr)), default=math.inf)
    near = [lr for lr in sorted(curve) if lr < cliff and doublings(lr, best) <= NEAR and math.isfinite(curve[lr])]
    return {lr: curve[lr] for lr in near}, cliff


def lr_regret(curve: LossByLR, chosen: float, noise: float, factor: float = 1) -> Regret:
    """Averages the regret over candidate curves, weighted by how well each fits the runs. `noise` is a run's sd.

    With a `factor`, it is the loss at that many times the chosen LR, minus that at as many times the best.
    """
    return _lr_regret(tuple(curve.items()), chosen, noise, math.log2(factor))


@lru_cache(maxsize=4096)  # a study is judged again after each wave of runs
def _lr_regret(runs: tuple[tuple[float, float], ...], chosen: float, noise: float, shift: float) -> Regret:
    curve = dict(runs)
    best, (near, cliff) = best_lr(curve), _near_the_best(curve)
    if len(near) < 3:  # a coarse search that was cut short
        near = {lr: loss for lr, loss in curve.items() if lr < cliff and math.isfinite(loss)}
    if not near or (len(set(near.values())) == 1 and not noise):  # nothing gives the curve a scale
        return Regret()
    lrs = sorted(near, key=lambda lr: doublings(lr, best))
    x, rise = np.log2(np.divide(lrs, best)), np.array([near[lr] - near[best] for lr in lrs])
    scales = SCALES * (rise[abs(x) <= max(1.1, *abs(x[:3]))].max() + noise or rise.max())
    precision = 1 / (noise**2 + (MISFIT * rise) ** 2 + (scales[0] / 3) ** 2)
    place, steepness, power, prior = CANDIDATES.T[..., None]
    place = place * max(2, *abs(x[:2]))

    def above_best(at: np.ndarray | float) -> np.ndarray:
        """Returns the height of each candidate curve at scale 1, as (candidates, LRs)."""
        return abs(at - place) ** power * np.where(at > place, steepness, 1)

    # Weighted squares of the misses, (candidates, scales), once each candidate has been moved up or down to fit.
    shape = above_best(x)
    shape, seen = shape - np.average(shape, 1, precision)[:, None], rise - np.average(rise, None, precision)
    misses = np.outer(shape**2 @ precision, scales**2) - 2 * np.outer(shape @ (precision * seen), scales)
    misses += seen**2 @ precision
    # If even the best parabola misses by more than the noise, the runs are noisier than was thought.
    excess = max(misses[power[:, 0] == 2].min() / max(len(x) - 3, 1), 1)
    weight = prior * np.exp((misses.min() - misses) / 2 / excess)

    highest_usable = x.max() + math.log2(cliff / max(lrs)) / 3  # training is taken to be safe for a third of the way
    regrets = above_best(math.log2(chosen / best) + shift) - above_best(np.minimum(place, highest_usable) + shift)
    regrets = np.minimum(regrets * scales, rise.max() + 3 * noise)  # two runs would allow any depth between them
    mean = float(np.average(regrets, weights=weight))
    return Regret(mean, float(np.average((regrets - mean) ** 2, weights=weight)))


def option_regret(losses: Sequence[float], noise: float) -> Regret:
    """Estimates the regret of keeping the option with the lowest loss, when each was seen with that noise."""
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
