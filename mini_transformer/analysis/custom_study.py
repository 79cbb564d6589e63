"""The whole method round any Python function."""

import math
from collections.abc import Callable, Iterable
from numbers import Integral

from mini_transformer.analysis.design import Design
from mini_transformer.analysis.reasons import Arm
from mini_transformer.analysis.search import DIVERGED, FAILED, PlannedRun, Search, cliffs
from mini_transformer.analysis.verdicts import MOST_SEEDS, Difference, look_counts, require_margin
from mini_transformer.errors import InputError, unknown

Train = Callable[[str, float, int], float | None]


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
    unless it comes only at the highest LRs of a search, where it counts as a divergence.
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

    found = design.verdicts(_carry_out(design, train, higher_is_better))
    if higher_is_better:
        for difference in found.values():
            difference.negate()
    return found


def _carry_out(design: Design, train: Train, higher_is_better: bool) -> dict[PlannedRun, float]:
    results: dict[PlannedRun, float] = {}
    errors: dict[PlannedRun, Exception] = {}
    while runs := design.next_runs(results):
        for run in runs:
            try:
                result = train(run.arm, run.lr, run.seed)
            except Exception as error:
                results[run], errors[run] = FAILED, error
            else:
                results[run] = _as_loss(result, run, higher_is_better)
            if errors and (faults := errors.keys() - cliffs(results)):
                raise next(error for run, error in errors.items() if run in faults)
    return results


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
