"""Verdicts on results that exist already, from any trainer."""

import math
from collections.abc import Iterable, Mapping
from statistics import fmean, variance

from mini_transformer.analysis.reasons import Arm, withhold
from mini_transformer.analysis.verdicts import (
    ALPHA,
    Difference,
    Losses,
    add_holm,
    decide,
    judge,
    require_margin,
    simultaneous,
    t_test,
)
from mini_transformer.errors import InputError, unknown

MAX_ARMS = 100
SMALLEST, LARGEST = 1e-150, 1e150  # so that a result can be squared


def compare(
    losses: Mapping[str, Iterable[float | None]],
    baseline: str,
    margin: float | None = None,
    paired: bool = True,
    higher_is_better: bool = False,
) -> dict[str, Difference]:
    """Each other arm against `baseline`. None, NaN or inf is a run that diverged.

    Paired runs are in seed order. Unpaired arms may have any numbers of runs.
    """
    table = {}
    for name, values in losses.items():
        try:
            if isinstance(values, str | Mapping):
                raise TypeError
            numbers = [math.nan if value is None else float(value) for value in values]
        except (TypeError, ValueError):
            raise InputError(f"The losses of '{name}' must be a list of numbers, one for each seed.") from None
        table[name] = {seed: loss if math.isfinite(loss) else None for seed, loss in enumerate(numbers)}
    found = compare_by_seed(table, baseline, margin, paired, higher_is_better)
    for name, gap in found.items():
        withhold(gap, Arm(name, baseline), Arm(baseline, baseline), table)
    return found


def compare_by_seed(
    table: dict[str, Losses],
    baseline: str,
    margin: float | None,
    paired: bool,
    higher_is_better: bool,
    counts: bool = False,
) -> dict[str, Difference]:
    if baseline not in table:
        raise unknown("baseline", baseline, table)
    if len(table) > MAX_ARMS:
        raise InputError(
            f"There are {len(table):,} arms, and the limit is {MAX_ARMS}. Check what names them, or split them."
        )
    require_margin(margin)
    for name, arm in table.items():
        if extreme := next((value for value in arm.values() if value and not SMALLEST < abs(value) < LARGEST), None):
            raise InputError(
                f"'{name}' has the result {extreme:g}, and the limits of its size are {SMALLEST:g} and {LARGEST:g}. "
                "Rescale the results, or leave that one empty if its run diverged."
            )
    if higher_is_better:
        table = {name: {seed: value and -value for seed, value in arm.items()} for name, arm in table.items()}
    found = judge(table, baseline, margin, counts=counts) if paired else _judge_unpaired(table, baseline, margin)
    if higher_is_better:
        for difference in found.values():
            difference.negate()
    return found


def _judge_unpaired(table: dict[str, Losses], baseline: str, margin: float | None) -> dict[str, Difference]:
    finished = {name: [loss for loss in arm.values() if loss is not None] for name, arm in table.items()}
    lost = {name: len(finished[name]) < len(table[name]) for name in table}
    family = sum(len(finished[name]) > 1 for name in table if name != baseline)
    found = {name: _welch(finished[name], finished[baseline], family) for name in table if name != baseline}
    for name, difference in found.items():
        difference.describe(finished[name], finished[baseline])
        decide(difference, margin, arm_lost=lost[name], baseline_lost=lost[baseline])
    add_holm(list(found.values()))
    return found


def _welch(arm: list[float], base: list[float], family: int) -> Difference:
    runs = min(len(arm), len(base))
    if runs < 2:
        return Difference(pairs=runs, diff=fmean(arm) - fmean(base) if runs else None)
    mean, ours, theirs = fmean(arm) - fmean(base), variance(arm) / len(arm), variance(base) / len(base)
    error, df = math.sqrt(ours + theirs), runs - 1.0
    if error:
        share = ours / (ours + theirs)
        df = 1 / (share**2 / (len(arm) - 1) + (1 - share) ** 2 / (len(base) - 1))
    found = simultaneous(mean, error, df, share=1, family=family)
    reach, found.p_plain = t_test(mean, error, df, ALPHA)
    found.pairs, found.ci_low, found.ci_high = runs, mean - reach, mean + reach
    return found
