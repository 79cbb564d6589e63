"""An arm's search for its LR and options: the tuning runs to make, and what it takes from them."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from mini_transformer.stats import tuning
from mini_transformer.stats.tuning import LossByLR, Regret

DIVERGED, FAILED = math.inf, math.nan  # as a run's result
EXTEND = 12  # how many LRs a search may add to its grid, unless study.extend says otherwise
MORE_OPTIONS = 4  # how many combinations it may add to those of study.tune
CurvesByOptions = dict[str, LossByLR]  # an arm's, by combination of options


class PlannedRun(NamedTuple):
    arm: str
    stage: str  # tune, confirm, replicate, or halve for a run of half the steps
    lr: float
    seed: int
    tuned: str = ""  # the combination of the arm's options, if it has several


Results = Mapping[PlannedRun, float]  # validation loss for tuning, and the loss that is judged for the rest


class Choice(NamedTuple):
    lr: float
    tuned: str


@dataclass(frozen=True)
class Search:
    grids: dict[str, list[float]] = field(default_factory=dict)  # the first LRs to try, for each combination of options
    extend: int = EXTEND
    beyond: Callable[[str], list[str]] = lambda tuned: []  # a combination's neighbours past the values given

    @property
    def only_choice(self) -> Choice | None:
        """Returns the one choice if there is nothing to search, and otherwise None."""
        choices = [Choice(lr, tuned) for tuned, grid in self.grids.items() for lr in grid]
        return choices[0] if len(choices) == 1 else None

    def runs_at_least(self) -> int:
        return sum(max(len(grid), min(self._budget(grid), tuning.LEAST_RUNS)) for grid in self.grids.values())

    def runs_at_most(self) -> int:
        """Counts the most runs that the search takes, unless it goes past the options that were given."""
        return sum(map(self._budget, self.grids.values()))

    def _budget(self, grid: list[float]) -> int:
        return len(grid) + self.extend if len(grid) > 1 else len(grid)

    def _grid(self, tuned: str) -> list[float]:
        return self.grids.get(tuned) or next(iter(self.grids.values()))

    def _left(self, tuned: str, curve: LossByLR) -> int:
        return max(self._budget(self._grid(tuned)) - len(curve), 0)

    def next_trials(self, curves: CurvesByOptions) -> list[Choice]:
        """Returns the choices to try next. There are none once the search is over."""
        if not curves:
            return [Choice(lr, tuned) for tuned, grid in self.grids.items() for lr in grid]
        trials = []
        for tuned, curve in curves.items():
            if left := self._left(tuned, curve):
                trials += [Choice(lr, tuned) for lr in tuning.next_lrs(curve)[:left]]
        if trials or not self.extend:
            return trials
        untried = [tuned for tuned in self.beyond(self.choice(curves).tuned) if tuned not in curves]
        room = len(self.grids) + MORE_OPTIONS - len(curves)
        return [Choice(lr, tuned) for tuned in untried[:room] for lr in self._grid(tuned)]

    def further_lr(self, curves: CurvesByOptions, choice: Choice) -> float | None:
        """Returns another LR to try near the chosen one, if the budget allows a run."""
        curve = curves[choice.tuned]
        return tuning.beside(curve, choice.lr) if self._left(choice.tuned, curve) else None

    def choice(self, curves: CurvesByOptions) -> Choice:
        tuned = min(curves, key=lambda tuned: min(curves[tuned].values()))
        return Choice(tuning.fitted_lr(curves[tuned]), tuned)


def cliffs(results: Results) -> set[PlannedRun]:
    """The tuning runs that raised an error at a higher LR than any that ended. They count as diverged."""
    highest: dict[tuple[str, str], float] = {}
    for run, loss in results.items():
        if run.stage == "tune" and not math.isnan(loss):
            highest[run.arm, run.tuned] = max(run.lr, highest.get((run.arm, run.tuned), 0))
    return {run for run in results if run.stage == "tune" and run.lr > highest.get((run.arm, run.tuned), math.inf)}


def failed_searches(results: Results) -> set[str]:
    """The arms with a tuning run that failed, and not at a cliff."""
    return {run.arm for run in results.keys() - cliffs(results) if run.stage == "tune" and math.isnan(results[run])}


def tuning_curves(results: Results) -> dict[str, CurvesByOptions]:
    """Groups the tuning runs by arm, and leaves out those that failed."""
    curves: dict[str, CurvesByOptions] = defaultdict(dict)
    for run, loss in {**results, **dict.fromkeys(cliffs(results), DIVERGED)}.items():
        if run.stage == "tune" and not math.isnan(loss):
            curves[run.arm].setdefault(run.tuned, {})[run.lr] = loss
    return curves


def regret(curves: CurvesByOptions, choice: Choice, noise: float) -> Regret:
    """Estimates what the choice of options and LR has cost. If the LR was given, the verdict is about that LR."""
    of_options = tuning.option_regret([min(curve.values()) for curve in curves.values()], noise)
    if len(curves.get(choice.tuned, {})) < 2:
        return of_options
    of_lr = tuning.lr_regret(curves[choice.tuned], choice.lr, noise)
    return Regret(of_lr.mean + of_options.mean, of_lr.variance + of_options.variance)
