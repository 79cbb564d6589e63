"""The method without folders: `compare` judges results that exist, and `run_custom_study` drives a Python function."""

import math
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from statistics import fmean, variance

from mini_transformer.errors import InputError, machine_failed, unknown
from mini_transformer.stats.arm import Arm
from mini_transformer.stats.design import Design
from mini_transformer.stats.search import DIVERGED, FAILED, RAISED, PlannedRun, Results, Search, cliffs
from mini_transformer.stats.verdicts import (
    ALPHA,
    MOST_SEEDS,
    Difference,
    Losses,
    add_holm,
    decide,
    judge,
    look_counts,
    require_margin,
    simultaneous,
    t_test,
)
from mini_transformer.stats.withheld import withhold

MAX_ARMS = 100
SMALLEST, LARGEST = 1e-150, 1e150  # so that a result can be squared
Train = Callable[[str, float, int], float | None]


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


def run_custom_study(
    train: Train,
    variants: Iterable[str],
    lrs: Iterable[float] | float,
    *,
    baseline: str | None = None,
    seeds: int = 5,
    max_seeds: int | None = None,
    margin: float | None = None,
    higher_is_better: bool = False,
    replicate: bool = False,
) -> dict[str, Difference]:
    """Tunes each variant's LR on seed 0, confirms it on the seeds from 1, and returns what `compare` does.

    `train(variant, lr, seed)` returns a number, or None if the run diverged. An exception in it is passed on,
    unless it comes only at the highest LRs of a search and is not the machine's doing: then it counts as a divergence.
    The baseline is the first variant unless one is named. With one LR nothing is tuned, and the verdict is at that LR.
    """
    names = _names(variants)
    baseline = names[0] if baseline is None else baseline
    if baseline not in names:
        raise unknown("baseline", baseline, map(str, names))
    require_margin(margin)
    grid, looks = _grid(lrs), _looks(seeds, max_seeds)
    arms = [Arm(name, baseline, Search({"": grid})) for name in names]
    design = Design(arms, looks, margin, replicate_from=looks[-1] + 1 if replicate else None)

    found = design.verdicts(_run_design(design, train, higher_is_better))
    if higher_is_better:
        for difference in found.values():
            difference.negate()
    return found


def _run_design(design: Design, train: Train, higher_is_better: bool) -> Results:
    results: dict[PlannedRun, float] = {}
    errors: dict[PlannedRun, Exception] = {}
    while (course := design.follow(results)).next_runs:
        for run in course.next_runs:
            try:
                result = train(run.arm, run.lr, run.seed)
            except Exception as error:
                results[run], errors[run] = FAILED if machine_failed(error) else RAISED, error
            else:
                results[run] = _as_loss(result, run, higher_is_better)
            if errors and (faults := errors.keys() - cliffs(results)):
                raise next(error for run, error in errors.items() if run in faults)
    return course.standing


def _names(variants: Iterable[str]) -> list[str]:
    names = [] if isinstance(variants, str) else list(variants)
    if len(names) < 2 or len(set(names)) < len(names):
        raise InputError(f"variants={variants!r} must be a list of two or more different names.")
    return names


def _grid(lrs: Iterable[float] | float) -> list[float]:
    try:
        grid = sorted({float(lr) for lr in lrs}) if isinstance(lrs, Iterable) else [float(lrs)]
    except (TypeError, ValueError):
        grid = []
    if isinstance(lrs, str) or not grid or not all(0 < lr < math.inf for lr in grid):
        raise InputError(f"lrs={lrs!r} must be a list of numbers above 0, such as [0.005, 0.01, 0.02].")
    return grid


def _looks(seeds: int, max_seeds: int | None) -> list[int]:
    if not isinstance(seeds, Integral) or not 1 <= seeds <= MOST_SEEDS:
        raise InputError(f"seeds={seeds!r} must be a count from 1 to {MOST_SEEDS:,}.")
    if max_seeds is not None and not (isinstance(max_seeds, Integral) and seeds <= max_seeds <= MOST_SEEDS):
        raise InputError(f"max_seeds={max_seeds!r} must be a count from seeds={seeds} to {MOST_SEEDS:,}.")
    return look_counts(seeds, max_seeds)


def _as_loss(result: float | None, run: PlannedRun, higher_is_better: bool) -> float:
    if result is None:
        return DIVERGED
    try:
        value = float(result)
    except (TypeError, ValueError):
        raise InputError(
            f"train({run.arm!r}, {run.lr:g}, {run.seed}) returned a {type(result).__name__}. "
            "It must return a number, or None if the run diverged."
        ) from None
    if not math.isfinite(value):
        return DIVERGED
    return -value if higher_is_better else value
