"""Paired differences against a baseline, and what may be concluded from them. docs/statistics.md has the method."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean, median_low, stdev

import numpy as np
from scipy import special

from mini_transformer.errors import InputError, Note
from mini_transformer.stats.tuning import Regret

ALPHA, POWER = 0.05, 0.8
BORROWED_DF = 8  # the most that the other arms' noise weighs, beside a comparison's own
TOO_NOISY = 10  # an arm is left out of the pooled variance if its own is this many times the median,
BY_CHANCE = 0.01  # and if chance would give such a ratio less often than this
MOVING_TOGETHER = 0.1  # two arms count once if their gap has under this share of a comparison's variance
TUNING_DF = 6  # the degrees of freedom that the variance from tuning is given, since a regret has a long tail
EARLY_SHARE = 0.2  # of ALPHA, spent on the looks before the last
MOST_SEEDS = 1000
DECIDED, NO_VERDICT = ("better", "worse", "equivalent"), "no verdict"

Losses = dict[int, float | None]  # by seed; None for a run that diverged or failed
RegretOf = Callable[[str, float], Regret]  # from an arm's name and the sd of a run


@dataclass
class Difference:
    """Variant minus baseline, over the seeds on which both finished."""

    verdict: str = NO_VERDICT
    pairs: int = 0
    diff: float | None = None
    low: float | None = None  # the simultaneous interval behind the verdict
    high: float | None = None
    p: float | None = None  # adjusted for the arms and the looks
    ci_low: float | None = None  # the plain interval and p of this comparison alone
    ci_high: float | None = None
    p_plain: float | None = None
    p_holm: float | None = None
    error: float = 0.0  # the standard error, tuning and timing included
    df: int = 0
    level: float = ALPHA  # two-sided, for this one comparison
    tuning_error: float = 0.0  # the part of `error` that more seeds would not reduce
    lr: float | None = None  # at which a study confirmed the arm
    same_as: str | None = None  # an arm that has the very same results
    holds_over_cells: bool | None = None  # whether the verdict stands with all of a study's cells as one family
    first: "Difference | None" = None  # if this is a replication, the win that it repeats
    note: Note | None = None  # why there is no verdict
    mean: float | None = None  # this and the next two are over the very seeds of `diff`
    sd: float | None = None
    baseline_mean: float | None = None

    @property
    def reason(self) -> str | None:
        """Why there is no verdict, and what to do about it."""
        return str(self.note) if self.note else None

    @property
    def detectable(self) -> float | None:
        """The smallest true difference that this comparison finds with 80% power."""
        return self.detectable_with(self.pairs, self.level) if self.error else None

    def detectable_with(self, seeds: int, level: float) -> float:
        """The same, if the noise stayed as it is and there were so many seeds."""
        seed_variance = max(self.error**2 - self.tuning_error**2, 0) * self.pairs / seeds
        return detectable_shift(self.df + seeds - self.pairs, level) * math.sqrt(seed_variance + self.tuning_error**2)

    @property
    def seeds_needed(self) -> int | None:
        """The seeds needed to find a true gap as large as `diff`. None if there is a verdict, or past MOST_SEEDS."""
        if not self.error or self.verdict != "inconclusive":
            return None
        counts = range(self.pairs + 1, MOST_SEEDS + 1)
        enough = bisect_left(counts, True, key=lambda n: self.detectable_with(n, self.level) <= abs(self.diff or 0))
        return counts[enough] if enough < len(counts) else None

    def describe(self, ours: Sequence[float], theirs: Sequence[float]) -> None:
        """Given the results that `diff` is from, so that a table's figures add up."""
        if ours and theirs:
            self.mean, self.sd, self.baseline_mean = fmean(ours), stdev(ours) if ours[1:] else None, fmean(theirs)

    def negate(self) -> None:
        """Turns a difference in negated scores into one in the scores. The verdict stays."""
        self.diff, self.mean, self.baseline_mean = map(_negated, (self.diff, self.mean, self.baseline_mean))
        self.low, self.high = _negated(self.high), _negated(self.low)
        self.ci_low, self.ci_high = _negated(self.ci_high), _negated(self.ci_low)
        if self.first:
            self.first.negate()


def _negated(value: float | None) -> float | None:
    return None if value is None else 0.0 - value


def require_margin(margin: float | None) -> None:
    if margin is not None and not 0 < margin < math.inf:
        raise InputError(f"margin={margin} must be a number above 0, in the unit of the losses.")


def look_counts(seeds: int, max_seeds: int | None) -> list[int]:
    """The seed counts at which a study that stops early draws verdicts. Each is about half as large again."""
    looks = [seeds]
    while max_seeds and looks[-1] < max_seeds:
        more = max(looks[-1] * 3 // 2, looks[-1] + 1)
        looks.append(max_seeds if more * 1.2 > max_seeds else more)
    return looks


def look_shares(looks: Sequence[int]) -> list[float]:
    """The share of ALPHA that each look spends."""
    early = [EARLY_SHARE * count / sum(looks[:-1]) for count in looks[:-1]]
    return [*early, 1 - sum(early)]


def share_left(further_looks: int) -> float:
    """A study spends all of ALPHA. One that looks at the same seeds again gets an early look's share, and then less."""
    return EARLY_SHARE / further_looks if further_looks else 1.0


def sidak(level: float, comparisons: int) -> float:
    """The level of each comparison at which the chance of any error among them is at most `level`."""
    return 1 - (1 - level) ** (1 / comparisons)


def judge(
    table: dict[str, Losses],
    baseline: str,
    margin: float | None,
    looks: Sequence[int] = (),
    regret_of: RegretOf = lambda arm, noise: Regret(),
    further_looks: Mapping[str, int] | None = None,
    all_pairs: bool = False,
    counts: bool = False,
) -> dict[str, Difference]:
    """The arms and the looks are one family: the chance of any wrong verdict among them is at most ALPHA.

    An arm keeps the figures of the look that decided it. `further_looks` counts, for each arm, the earlier studies
    that showed its gap on these seeds under other looks. With `all_pairs` the family is every pair of arms.
    """
    seeds = sorted({seed for losses in table.values() for seed in losses})
    if len(looks) < 2:
        looks = [len(seeds)]
    found = {name: Difference() for name in table if name != baseline}
    for before, count, share in zip([0, *looks], looks, look_shares(looks)):
        known = {name: np.array([losses.get(seed) for seed in seeds[:count]], float) for name, losses in table.items()}
        for name in found:
            shared = [seed for seed in seeds[:count] if seed in table[name] and seed in table[baseline]]
            has_new_seeds = not set(shared).isdisjoint(seeds[before:count])
            if found[name].verdict in DECIDED or not has_new_seeds:
                continue
            left = share_left((further_looks or {}).get(name, 0))
            found[name] = _estimate(known, name, baseline, share * left, regret_of, all_pairs, counts)
            paired = ~np.isnan(known[name] - known[baseline])
            found[name].describe(known[name][paired].tolist(), known[baseline][paired].tolist())
            finished = [(table[name][seed] is not None, table[baseline][seed] is not None) for seed in shared]
            decide(found[name], margin, arm_lost=(False, True) in finished, baseline_lost=(True, False) in finished)
    add_holm(list(found.values()))
    return found


def _estimate(
    known: dict[str, np.ndarray],
    arm: str,
    baseline: str,
    share: float,
    regret_of: RegretOf,
    all_pairs: bool,
    counts: bool,
) -> Difference:
    gaps = _gaps(known[arm], known[baseline])
    pairs = len(gaps)
    if pairs < 2:
        return Difference(pairs=pairs, diff=float(gaps[0]) if pairs else None)
    mean, own_variance = float(gaps.mean()), float(gaps.var(ddof=1))
    if not counts and np.abs(gaps).max() <= 1e-12 * np.nanmax(np.abs(known[baseline])):  # the very same losses
        return Difference("inconclusive", pairs, mean, 0.0, 0.0, 1.0, mean, mean, 1.0)

    if counts:
        variance, df = _count_variance(known[arm], known[baseline]), pairs - 1
        own_variance = variance
    elif all_pairs:  # the same whichever of the two is called the baseline
        variance, df = _pooled_variance(known, max(arm, baseline), min(arm, baseline))
    else:
        variance, df = _pooled_variance(known, arm, baseline)
    run_sd = math.sqrt(variance / 2)
    ours, theirs = regret_of(arm, run_sd), regret_of(baseline, run_sd)
    tuning_variance = ours.variance + theirs.variance + (ours.mean - theirs.mean) ** 2
    error = math.sqrt(variance / pairs + tuning_variance)
    if tuning_variance:
        # Satterthwaite's formula. It may add only half, since both parts rest on the same estimate of the noise.
        of_tuning = tuning_variance / error**2
        df = min(round(1 / ((1 - of_tuning) ** 2 / df + of_tuning**2 / TUNING_DF)), df + df // 2)
    found = simultaneous(mean, error, df, share, family_size(len(known), all_pairs))
    found.pairs, found.tuning_error = pairs, math.sqrt(tuning_variance)
    reach, found.p_plain = t_test(mean, math.sqrt(own_variance / pairs), pairs - 1, ALPHA)
    found.ci_low, found.ci_high = mean - reach, mean + reach
    return found


def family_size(arms: int, all_pairs: bool) -> int:
    return math.comb(arms, 2) if all_pairs else arms - 1


def _count_variance(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The variance of a gap in counts. Seeds often agree exactly, so it is at least Poisson's plus one event."""
    both = ~np.isnan(ours - theirs)
    return max(float(_gaps(ours, theirs).var(ddof=1)), float((ours + theirs)[both].sum() + 1) / int(both.sum()))


def simultaneous(mean: float, error: float, df: float, share: float, family: int) -> Difference:
    """The t interval of one of `family` comparisons, which together spend that share of ALPHA."""
    level = sidak(share * ALPHA, family)
    reach, p = t_test(mean, error, df, level)
    p_of_family = float(special.betainc(1, family, p))  # 1 - (1 - p) ** family, exact for a tiny p
    return Difference(
        verdict="inconclusive",
        diff=mean,
        low=mean - reach,
        high=mean + reach,
        p=min(p_of_family / share, 1.0),
        error=error,
        df=int(df),
        level=level,
    )


def t_test(mean: float, error: float, df: float, level: float) -> tuple[float, float]:
    """Half the width of the interval, and the two-sided p."""
    return -float(special.stdtrit(df, level / 2)) * error, 2 * float(special.stdtr(df, -abs(mean) / max(error, 1e-300)))


def _gaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    gaps = first - second
    return gaps[~np.isnan(gaps)]


def _pooled_variance(known: dict[str, np.ndarray], arm: str, baseline: str) -> tuple[float, int]:
    """The variance of an arm's gap to the baseline, and its degrees of freedom, with help from the other arms' gaps."""
    gaps = {name: _gaps(losses, known[baseline]) for name, losses in known.items() if name != baseline}
    variances = {name: float(values.var(ddof=1)) for name, values in gaps.items() if len(values) > 1}
    own, own_df = variances[arm], len(gaps[arm]) - 1
    too_noisy = max(TOO_NOISY, special.fdtri(own_df, own_df, 1 - BY_CHANCE)) * max(median_low(variances.values()), own)

    def move_together(first: str, second: str) -> bool:
        between = _gaps(known[first], known[second])
        return len(between) > 1 and between.var(ddof=1) <= MOVING_TOGETHER * own

    lenders: list[str] = []
    for name, variance in variances.items():
        counted = (baseline, arm, *lenders)
        if variance <= too_noisy and not any(move_together(name, other) for other in counted):
            lenders.append(name)
    # All gaps share the baseline's noise, so a lender is worth only half of its degrees of freedom.
    borrowed = min(BORROWED_DF, 2 * own_df, sum(len(gaps[name]) - 1 for name in lenders) // 2)
    if not borrowed:
        return own, own_df
    pooled = (own_df * own + borrowed * fmean(variances[name] for name in lenders)) / (own_df + borrowed)
    return max(pooled, own), own_df + borrowed  # quieter arms must not make a noisy one look certain


def decide(difference: Difference, margin: float | None, arm_lost: bool = False, baseline_lost: bool = False) -> None:
    """Sets the verdict. `arm_lost` says that the arm did not finish a seed that the baseline did."""
    if difference.low is None or difference.high is None:
        return
    # An arm that fails where the other finishes cannot win, since nothing bounds what that seed cost it.
    if arm_lost and (difference.low <= 0 or baseline_lost):
        difference.high, difference.p = math.inf, 1.0
    if baseline_lost and difference.high >= 0:
        difference.low, difference.p = -math.inf, 1.0
    difference.verdict = _verdict(difference.low, difference.high, None if arm_lost or baseline_lost else margin)


def _verdict(low: float, high: float, margin: float | None) -> str:
    if margin and -margin <= low and high <= margin:
        return "equivalent"
    if high < 0:
        return "better"
    return "worse" if low > 0 else "inconclusive"


def holds_over(cells: int, difference: Difference, margin: float | None) -> bool | None:
    """Whether a verdict stands when so many cells share ALPHA. None if there is no verdict."""
    if difference.verdict not in DECIDED or difference.diff is None:
        return None
    reach, _ = t_test(difference.diff, difference.error, max(difference.df, 1), sidak(difference.level, cells))
    margin = margin if difference.verdict == "equivalent" else None
    return _verdict(difference.diff - reach, difference.diff + reach, margin) == difference.verdict


def change_in_gap(gap: Difference, main: Difference, family: int) -> tuple[float, float, float] | None:
    """How a gap differs from that in the main cell, with its interval. The two cells count as independent."""
    if gap.diff is None or main.diff is None or not (gap.error and main.error):
        return None
    if any(one.reason or math.isinf((one.high or 0) - (one.low or 0)) for one in (gap, main)):
        return None
    error, change = math.hypot(gap.error, main.error), gap.diff - main.diff
    df = error**4 / (gap.error**4 / gap.df + main.error**4 / main.df)
    reach, _ = t_test(change, error, df, sidak(min(gap.level, main.level), family))
    return change, change - reach, change + reach


def add_holm(differences: list[Difference]) -> None:
    plain = [1.0 if difference.p_plain is None else difference.p_plain for difference in differences]
    for difference, adjusted in zip(differences, holm(plain)):
        if difference.p_plain is not None:
            difference.p_holm = adjusted


def holm(p_values: Sequence[float]) -> list[float]:
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(np.array(p_values)[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)[np.argsort(order)].tolist()


@cache
def detectable_shift(df: int, level: float) -> float:
    """The gap that a two-sided t-test can be expected to find, in standard errors."""
    critical = -special.stdtrit(df, level / 2)
    return float(special.nctdtrinc(df, 1 - POWER, critical))
