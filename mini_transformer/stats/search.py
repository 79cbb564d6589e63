"""An arm's search for its LR, options and gain: the tuning runs to make, and what it takes from them."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

import numpy as np

from mini_transformer.stats import tuning
from mini_transformer.stats.tuning import LossByLR, Regret

# The results of runs that gave no number.
DIVERGED = math.inf
RAISED = -math.inf  # its own code raised an error
FAILED = math.nan  # anything else, as when it was killed or the disk was full
EXTEND = 12  # how many LRs a search may add to its grid, unless study.extend says otherwise
MORE_OPTIONS = 4  # how many combinations it may add to those of study.tune
MORE_GAINS = 4  # the same for gains
FAR = 0.9  # doublings from the chosen LR, past which a tuning run is a rival to it
CLEARLY = 1.5  # standard errors, by which a rival must beat the mean of the seeds
NOISY = 0.05  # training is erratic if a run's sd is over this share of the whole height of its LR's curve
LEAST_SEEDS = 3  # that can show a search to be wrong
CurvesByOptions = dict[str, LossByLR]  # an arm's, by combination of options


class PlannedRun(NamedTuple):
    arm: str
    stage: str  # tune, confirm, replicate, or halve for a run of half the steps
    lr: float
    seed: int
    tuned: str = ""  # the combination of the arm's options, if it has several
    gain: float = 1.0  # which multiplies the arm's ffn.gain

    @property
    def validation(self) -> "PlannedRun":
        """The key of a confirming run's result as tuning measures it, if it is judged on another figure."""
        return self._replace(stage="validate")


Results = Mapping[PlannedRun, float]  # validation loss for tuning, and the loss that is judged for the rest


class Choice(NamedTuple):
    lr: float
    tuned: str
    gain: float = 1.0


@dataclass
class GainCurve:
    """An arm's tuning runs at one LR. The one at gain 1 is among those that chose the LR."""

    lr: float = 0.0
    losses: dict[float, float] = field(default_factory=dict)  # by gain; it is empty if no gain was tried

    @property
    def saving(self) -> float:
        """How far the best run is below that at gain 1."""
        return self.losses[1.0] - min(self.losses.values()) if self.losses else 0.0


def has_ended(result: float) -> bool:
    return result > RAISED


@dataclass(frozen=True)
class Search:
    grids: dict[str, list[float]] = field(default_factory=dict)  # the first LRs to try, for each combination of options
    extend: int = EXTEND
    beyond: Callable[[str], list[str]] = lambda tuned: []  # a combination's neighbours past the values given
    gains: Sequence[float] = ()  # the first gains to try beside 1, once the LR is chosen

    @property
    def only_choice(self) -> Choice | None:
        """Returns the one choice if there is nothing to search, and otherwise None."""
        choices = [Choice(lr, tuned) for tuned, grid in self.grids.items() for lr in grid]
        return choices[0] if len(choices) == 1 and not self.gains else None

    def runs_at_least(self) -> int:
        of_lrs = sum(max(len(grid), min(self._budget(grid), tuning.LEAST_RUNS)) for grid in self.grids.values())
        return of_lrs + len(self.gains)

    def runs_at_most(self) -> int:
        """Counts the most runs that the search takes, unless it goes past the options that were given or is redone."""
        return sum(map(self._budget, self.grids.values())) + self._gain_budget

    @property
    def _gain_budget(self) -> int:
        return len(self.gains) + min(self.extend, MORE_GAINS) if self.gains else 0

    def _budget(self, grid: list[float]) -> int:
        return len(grid) + self.extend if len(grid) > 1 else len(grid)

    def _grid(self, tuned: str) -> list[float]:
        return self.grids.get(tuned) or next(iter(self.grids.values()))

    def _left(self, tuned: str, curve: LossByLR) -> int:
        return max(self._budget(self._grid(tuned)) - len(curve), 0)

    def next_trials(self, curves: CurvesByOptions, by_gain: GainCurve) -> list[Choice]:
        """Returns the choices to try next. There are none once the search is over."""
        if trials := self._next_lrs(curves):
            return trials
        gains = list(self.gains)
        if len(by_gain.losses) <= self._gain_budget and (beyond := tuning.next_gain(by_gain.losses)):
            gains.append(beyond)
        lr, tuned, _ = self.choice(curves, by_gain)
        lr = tuning.nearest_lr(curves[tuned], lr)
        return [Choice(lr, tuned, gain) for gain in gains if gain not in by_gain.losses]

    def _next_lrs(self, curves: CurvesByOptions) -> list[Choice]:
        if not curves:
            return [Choice(lr, tuned) for tuned, grid in self.grids.items() for lr in grid]
        trials = []
        for tuned, curve in curves.items():
            if left := self._left(tuned, curve):
                trials += [Choice(lr, tuned) for lr in tuning.next_lrs(curve)[:left]]
        if trials or not self.extend:
            return trials
        untried = [tuned for tuned in self.beyond(self.choice(curves, GainCurve()).tuned) if tuned not in curves]
        room = len(self.grids) + MORE_OPTIONS - len(curves)
        return [Choice(lr, tuned) for tuned in untried[:room] for lr in self._grid(tuned)]

    def further_trials(self, curves: CurvesByOptions, by_gain: GainCurve, choice: Choice) -> Iterator[Choice]:
        """Yields another LR and another gain to try near the chosen ones, as far as the budgets allow."""
        curve = curves[choice.tuned]
        if self._left(choice.tuned, curve) and (lr := tuning.beside(curve, choice.lr)):
            yield Choice(lr, choice.tuned)
        if 0 < len(by_gain.losses) <= self._gain_budget and (gain := tuning.beside(by_gain.losses, choice.gain)):
            yield Choice(by_gain.lr, choice.tuned, gain)

    def choice(self, curves: CurvesByOptions, by_gain: GainCurve) -> Choice:
        tuned = min(curves, key=lambda tuned: min(curves[tuned].values()))
        gain = tuning.fitted_lr(by_gain.losses) if by_gain.losses else 1.0
        return Choice(tuning.fitted_lr(curves[tuned]), tuned, gain)


def cliffs(results: Results) -> set[PlannedRun]:
    """The tuning runs that count as diverged: they raised an error above every LR that ended, or at another gain."""
    highest: dict[tuple[str, str], float] = {}
    for run, loss in results.items():
        if run.stage == "tune" and has_ended(loss):
            highest[run.arm, run.tuned] = max(run.lr, highest.get((run.arm, run.tuned), 0))
    raised = [run for run, loss in results.items() if run.stage == "tune" and loss == RAISED]
    return {run for run in raised if run.gain != 1 or run.lr > highest.get((run.arm, run.tuned), math.inf)}


def failed_searches(results: Results) -> set[str]:
    """The arms with a tuning run that did not end, and not at a cliff."""
    return {run.arm for run in results.keys() - cliffs(results) if run.stage == "tune" and not has_ended(results[run])}


def _tuning_runs(results: Results) -> Results:
    """Leaves out those that failed."""
    with_cliffs = {**results, **dict.fromkeys(cliffs(results), DIVERGED)}
    return {run: loss for run, loss in with_cliffs.items() if run.stage == "tune" and has_ended(loss)}


def tuning_curves(results: Results) -> dict[str, CurvesByOptions]:
    """Groups the runs at gain 1 by arm."""
    curves: dict[str, CurvesByOptions] = defaultdict(dict)
    for run, loss in _tuning_runs(results).items():
        if run.gain == 1:
            curves[run.arm].setdefault(run.tuned, {})[run.lr] = loss
    return curves


def gain_curves(results: Results) -> dict[str, GainCurve]:
    """Groups the runs that tried a gain by arm."""
    runs, curves = _tuning_runs(results), defaultdict[str, GainCurve](GainCurve)
    for run, loss in runs.items():
        if run.gain != 1:
            curves[run.arm].lr = run.lr
            curves[run.arm].losses |= {1.0: runs.get(run._replace(gain=1.0), DIVERGED), run.gain: loss}
    return curves


def regret(curves: CurvesByOptions, by_gain: GainCurve, choice: Choice, noise: float, lr_factor: float = 1) -> Regret:
    """Estimates what the choice has cost a run at `lr_factor` times its LR. An LR that was given costs nothing."""
    by_lr = curves.get(choice.tuned, {})
    parts = [tuning.option_regret([min(curve.values()) for curve in curves.values()], noise)]
    if len(by_lr) > 1:
        parts.append(tuning.lr_regret(by_lr, choice.lr, noise, lr_factor))
    if by_gain.losses:
        parts.append(tuning.lr_regret(by_gain.losses, choice.gain, noise))
    if by_gain.losses and noise > NOISY * tuning.height(by_lr):  # the gain's curve may then have a second dip
        best = tuning.best_lr(by_gain.losses)
        rivals = [loss for gain, loss in by_gain.losses.items() if tuning.doublings(gain, best) > FAR]
        parts.append(tuning.option_regret([by_gain.losses[best], *rivals], noise))
    return Regret(sum(part.mean for part in parts), sum(part.variance for part in parts))


def lucky_runs(results: Results, arms: Collection[str]) -> Results:
    """Returns the tuning runs that misled the searches of one cell's arms, each with the loss that its seeds gave.

    A search was misled if a run at a rival LR clearly beats the arm's seeds. Its best run is then the lucky one.
    """
    losses, confirmed = defaultdict[str, list[float]](list), {}
    for run, result in results.items():
        if run.stage == "confirm" and run.arm in arms and math.isfinite(loss := results.get(run.validation, result)):
            losses[run.arm].append(loss)
            confirmed[run.arm] = run
    variances = {arm: float(np.var(seeds, ddof=1)) for arm, seeds in losses.items() if len(seeds) >= LEAST_SEEDS}
    if not variances:
        return {}
    # Seeds are noisy at too high an LR, so the quieter arms say better how noisy a rival is.
    quiet = sorted(variances.values())[(len(variances) - 1) // 4]
    found, curves, by_gain = {}, tuning_curves(results), gain_curves(results)
    tuning_seed = next((run.seed for run in results if run.stage == "tune"), 0)
    for arm, variance in variances.items():
        chosen, curve = confirmed[arm], curves[arm].get(confirmed[arm].tuned, {})
        rival = min((loss for lr, loss in curve.items() if tuning.doublings(lr, chosen.lr) > FAR), default=math.inf)
        error = math.sqrt(variance / len(losses[arm]) + min(variance, quiet))
        # The curve is at gain 1, so the seeds give back what their gain has clearly saved them.
        mean = fmean(losses[arm]) + max(by_gain[arm].saving - error, 0)
        if mean - rival > CLEARLY * error:
            found[PlannedRun(arm, "tune", tuning.best_lr(curve), tuning_seed, chosen.tuned)] = mean
    return found
