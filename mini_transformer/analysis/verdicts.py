"""Paired differences against a baseline, and what may be concluded from them. docs/statistics.md has the method."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import median_low

import numpy as np
from scipy import optimize, special, stats

from mini_transformer.errors import InputError, unknown

ALPHA, POWER = 0.05, 0.8
BORROWED_DF = 6  # the most that the other arms' noise weighs, beside a comparison's own
# An arm lends no noise if that would be this unlikely were all alike. Less will do if its mean is FAR sds away too.
WILD, WILD_IF_FAR, FAR = 0.002, 0.03, 3
EARLY_SHARE = 0.2  # of ALPHA, spent on the looks before the last
MOST_SEEDS = 1000
DECIDED = ("better", "worse", "equivalent")
Losses = dict[int, float | None]  # by seed; None for a run that diverged


@dataclass
class Difference:
    """Variant minus baseline, over the seeds on which both finished."""

    verdict: str = "no verdict"
    pairs: int = 0
    diff: float | None = None
    low: float | None = None  # the simultaneous interval, and the adjusted p, behind the verdict
    high: float | None = None
    p: float | None = None
    ci_low: float | None = None  # the plain paired figures
    ci_high: float | None = None
    p_plain: float | None = None
    p_holm: float | None = None
    error: float = 0.0  # the moderated standard error,
    df: int = 0  # its degrees of freedom,
    level: float = ALPHA  # and the two-sided level of this one comparison

    @property
    def detectable(self) -> float | None:
        """The smallest true difference that this comparison finds with 80% power."""
        return detectable_shift(self.df, self.level) * self.error if self.error else None

    @property
    def seeds_needed(self) -> int | None:
        """To find a true difference as large as `diff`. None if there is a verdict, or past MOST_SEEDS."""
        if not self.error or self.verdict != "inconclusive":
            return None

        def finds(seeds: int) -> bool:
            shift = detectable_shift(self.df + seeds - self.pairs, self.level)
            return shift * self.error * math.sqrt(self.pairs / seeds) <= abs(self.diff or 0)

        counts = range(self.pairs + 1, MOST_SEEDS + 1)
        enough = bisect_left(counts, True, key=finds)
        return counts[enough] if enough < len(counts) else None


def compare(
    losses: Mapping[str, Iterable[float | None]], baseline: str, margin: float | None = None
) -> dict[str, Difference]:
    """Each other arm against `baseline`, from each arm's losses in seed order. None, NaN or inf is a diverged run."""
    if baseline not in losses:
        raise unknown("baseline", baseline, losses)
    if margin is not None and not 0 < margin < math.inf:
        raise InputError(f"margin={margin} must be a number above 0, in the unit of the losses.")
    table = {}
    for name, values in losses.items():
        try:
            if isinstance(values, str | Mapping):
                raise TypeError
            numbers = [math.nan if value is None else float(value) for value in values]
        except (TypeError, ValueError):
            raise InputError(f"The losses of '{name}' must be a list of numbers, one for each seed.") from None
        table[name] = {seed: loss if math.isfinite(loss) else None for seed, loss in enumerate(numbers)}
    return judge(table, baseline, margin)


def look_counts(seeds: int, max_seeds: int | None) -> list[int]:
    """The seed counts at which a study that stops early draws verdicts. Each is about half as large again."""
    looks = [seeds]
    while max_seeds and looks[-1] < max_seeds:
        more = max(looks[-1] * 3 // 2, looks[-1] + 1)
        looks.append(max_seeds if more * 1.2 > max_seeds else more)
    return looks


def judge(
    table: dict[str, Losses], baseline: str, margin: float | None, looks: Sequence[int] = ()
) -> dict[str, Difference]:
    """The arms and the looks are one family: the chance of any wrong verdict among them is at most ALPHA.

    An arm keeps the figures of the look that decided it.
    """
    seeds = sorted({seed for losses in table.values() for seed in losses})
    looks = looks if len(looks) > 1 else [len(seeds)]
    early = [EARLY_SHARE * count / sum(looks[:-1]) for count in looks[:-1]]
    found = {name: Difference() for name in table if name != baseline}
    before = 0
    for count, share in zip(looks, [*early, 1 - sum(early)]):
        known = {name: np.array([losses.get(seed) for seed in seeds[:count]], float) for name, losses in table.items()}
        for name in found:
            if found[name].verdict not in DECIDED and any(
                s in table[name] and s in table[baseline] for s in seeds[before:count]
            ):
                others = [losses for other, losses in known.items() if other not in (name, baseline)]
                found[name] = difference = _estimate(known[name], known[baseline], others, share, len(found))
                ran = [seed for seed in seeds[:count] if seed in table[name] and seed in table[baseline]]
                _decide(difference, margin, *([table[arm][seed] is None for seed in ran] for arm in (name, baseline)))
        before = count
    for difference, adjusted in zip(
        found.values(), holm([1.0 if d.p_plain is None else d.p_plain for d in found.values()])
    ):
        difference.p_holm = None if difference.p_plain is None else adjusted
    return found


def _estimate(arm: np.ndarray, base: np.ndarray, others: list[np.ndarray], share: float, family: int) -> Difference:
    gaps = (arm - base)[~np.isnan(arm - base)]
    pairs = len(gaps)
    if pairs < 2:
        return Difference(pairs=pairs, diff=float(gaps[0]) if pairs else None)
    mean, own = float(gaps.mean()), float(gaps.var(ddof=1))
    if own < 1e-24 and abs(mean) < 1e-12:  # twins, which share their runs
        return Difference("inconclusive", pairs, mean, 0.0, 0.0, 1.0, mean, mean, 1.0)
    others_variance, others_df = _noise_of_others((arm + base) / 2, own, pairs - 1, others)
    borrowed = min(BORROWED_DF, 2 * (pairs - 1), others_df)
    df = pairs - 1 + borrowed
    error = math.sqrt(((pairs - 1) * own + borrowed * others_variance) / df / pairs)
    level = 1 - (1 - share * ALPHA) ** (1 / family)  # Sidak's
    reach, p = _t_test(mean, error, df, level)
    plain_reach, p_plain = _t_test(mean, math.sqrt(own / pairs), pairs - 1, ALPHA)
    return Difference(
        verdict="inconclusive",
        pairs=pairs,
        diff=mean,
        low=mean - reach,
        high=mean + reach,
        p=min(float(special.betainc(1, family, p)) / share, 1.0),  # 1 - (1 - p) ** family, exact for a tiny p
        ci_low=mean - plain_reach,
        ci_high=mean + plain_reach,
        p_plain=p_plain,
        error=error,
        df=df,
        level=level,
    )


def _t_test(mean: float, error: float, df: int, level: float) -> tuple[float, float]:
    """Half the width of the interval, and the two-sided p."""
    return -float(special.stdtrit(df, level / 2)) * error, 2 * float(special.stdtr(df, -abs(mean) / max(error, 1e-300)))


def _noise_of_others(pair: np.ndarray, own: float, own_df: int, others: list[np.ndarray]) -> tuple[float, int]:
    """The variance of a paired difference, and its degrees of freedom, from the arms outside a comparison.

    It is the arm-by-seed residual of a table in which the two compared arms are one, their mean `pair`.
    """

    def contrast(losses: np.ndarray, centre: np.ndarray, arms: int) -> tuple[float, int]:
        gaps = (losses - centre)[~np.isnan(losses - centre)]
        return (2 * float(gaps.var(ddof=1)) / (1 + 1 / arms), len(gaps) - 1) if len(gaps) > 1 else (0.0, 0)

    # Twins tell nothing new: they have the same contrast, which is own / 3 for a twin of either compared arm.
    by_noise = {contrast(losses, pair, 2): losses for losses in others}
    lenders = {noise: losses for noise, losses in by_noise.items() if noise[1] and not math.isclose(noise[0], own / 3)}
    typical = median_low([own, *(variance for variance, _ in lenders)])
    typical_df = own_df * max(len(lenders) // 2, 1)
    centre, arms, squares, total = pair, 2, 0.0, 0
    for (variance, df), losses in sorted(lenders.items(), key=lambda item: -item[0][1]):
        far = np.nanmean(losses - pair) ** 2 > FAR**2 * variance
        if variance <= typical * special.fdtri(df, typical_df, 1 - (WILD_IF_FAR if far else WILD)):
            variance, df = contrast(losses, centre, arms)
            squares, total = squares + variance * df, total + df
            centre, arms = (centre * arms + losses) / (arms + 1), arms + 1
    return squares / max(total, 1), total


def _decide(difference: Difference, margin: float | None, diverged: list[bool], base_diverged: list[bool]) -> None:
    if difference.low is None or difference.high is None:
        return
    # No arm wins on the seeds that it survived: nothing bounds what the others cost it.
    lost, gained = (True, False) in zip(diverged, base_diverged), (False, True) in zip(diverged, base_diverged)
    if lost and (difference.low <= 0 or gained):
        difference.high, difference.p = math.inf, 1.0
    if gained and difference.high >= 0:
        difference.low, difference.p = -math.inf, 1.0
    if margin and not (lost or gained) and -margin <= difference.low and difference.high <= margin:
        difference.verdict = "equivalent"
    elif difference.high < 0 or difference.low > 0:
        difference.verdict = "better" if difference.high < 0 else "worse"


def holm(p_values: Sequence[float]) -> list[float]:
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(np.array(p_values)[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)[np.argsort(order)].tolist()


@cache
def detectable_shift(df: int, level: float) -> float:
    """In standard errors, for a two-sided t-test."""
    critical = stats.t.isf(level / 2, df)

    def surplus_power(shift: float) -> float:
        return stats.nct.sf(critical, df, shift) + np.nan_to_num(stats.nct.sf(critical, df, -shift)) - POWER

    return optimize.brentq(surplus_power, 0, 2 * critical + 2)


def lr_sensitivity(losses: Sequence[float | None], initial: float) -> float:
    """Wortsman et al.'s: the mean over LRs of how far the loss, capped at the untrained model's, is from the best."""
    capped = np.minimum([initial if loss is None else loss for loss in losses], initial)
    return float(capped.mean() - capped.min())
