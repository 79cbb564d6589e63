"""The design of a study: from the results so far, the runs to make next, or the verdicts.

It knows no folders, processes or torch. Built-in training, a user's function and the simulations all drive it.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from mini_transformer.analysis import tuning
from mini_transformer.analysis.tuning import Curve, Regret
from mini_transformer.analysis.verdicts import ALPHA, DECIDED, Difference, Losses, holds_over, judge, look_shares, sidak

DIVERGED, FAILED = math.inf, math.nan  # as a run's result
FIRST_SEEDS = 3  # after which the design says how small a gap it will find


class Run(NamedTuple):
    arm: str
    stage: str  # tune, confirm or replicate
    lr: float
    seed: int
    tuned: str = ""  # the combination of the arm's options, if it has several


Results = Mapping[Run, float]  # validation loss for tuning, and the loss that is judged for the rest


class Choice(NamedTuple):
    lr: float
    tuned: str


@dataclass(frozen=True)
class DesignArm:
    name: str
    baseline: str  # the arm that it is compared with; a baseline names itself
    grids: dict[str, list[float]] = field(default_factory=dict)  # the first LRs to try, for each combination of options
    below: str | None = None  # on a ladder, the same arm one rung down
    carries_lr: bool = False  # it takes that arm's LR without a search


@dataclass(frozen=True)
class Design:
    arms: list[DesignArm]
    looks: list[int]  # the seed counts at which verdicts are drawn
    margin: float | None = None
    extend: int = 2  # how many LRs a search may add to its grid
    fit: bool = True  # False: take the best LR of those tried
    tuning_seed: int = 0  # the seeds after it confirm
    replicate_from: int | None = None  # the first seed on which winners are repeated; None: they are not

    @property
    def confirming_seeds(self) -> range:
        return range(self.tuning_seed + 1, self.tuning_seed + self.looks[-1] + 1)

    def least_runs(self, arm: DesignArm) -> int:
        """If no search is extended, and the first look decides."""
        sizes = [3 if arm.below and len(grid) > 1 else len(grid) for grid in arm.grids.values()]
        is_searched = sum(sizes) > 1 and not arm.carries_lr
        return self.looks[0] + sum(sizes) * is_searched

    def most_runs(self, arm: DesignArm) -> int:
        """Before any replication."""
        searches = sum(len(grid) > 1 and not arm.carries_lr for grid in arm.grids.values())
        return self.least_runs(arm) + searches * self.extend + self.looks[-1] - self.looks[0]

    def next_runs(self, results: Results) -> list[Run]:
        """Those that can be made now, in any order. It is empty when the study is over."""
        return [run for run in self.runs(results) if run not in results]

    def runs(self, results: Results) -> list[Run]:
        """All that these results call for. They follow from the results alone, so a stopped study ends the same."""
        runs: list[Run] = []
        for wave in self._waves(results):
            runs += wave
            if any(run not in results for run in wave):
                break
        return runs

    def _waves(self, results: Results) -> Iterator[list[Run]]:
        """Each wave is asked for only once all the runs of the one before have results."""
        choices: dict[str, Choice] = {}
        for rung in self._rungs():
            yield from self._tune(rung, results, choices)

        seen: dict[Run, float] = {run: loss for run, loss in results.items() if run.stage == "tune"}
        going = list(choices)
        for done, count in zip([0, *self.looks], self.looks):
            seeds = self.confirming_seeds[done:count]
            wave = [Run(arm, "confirm", choices[arm].lr, seed, choices[arm].tuned) for seed in seeds for arm in going]
            yield wave
            seen |= {run: results[run] for run in wave}
            if count < self.looks[-1]:
                undecided = self._undecided(seen)
                going = [arm for arm in going if arm in undecided]

        if self.replicate_from is not None:
            counts = self._seeds_to_replicate(seen)
            yield [
                Run(arm, "replicate", choices[arm].lr, self.replicate_from + number, choices[arm].tuned)
                for number in range(max(counts.values(), default=0))
                for arm in counts
                if number < counts[arm]
            ]

    def _rungs(self) -> list[list[DesignArm]]:
        """The arms in the order in which they can be tuned. Without a ladder, all can be tuned at once."""
        heights: dict[str | None, int] = {None: -1}
        rungs = defaultdict(list)
        for arm in self.arms:
            heights[arm.name] = heights[arm.below] + 1
            rungs[heights[arm.name]].append(arm)
        return list(rungs.values())

    def _tune(self, arms: list[DesignArm], results: Results, choices: dict[str, Choice]) -> Iterator[list[Run]]:
        """Adds each arm's choice to `choices`. An arm with a failed run gets none, rather than a lesser search."""
        wave = []
        for arm in arms:
            if arm.below is not None and arm.below not in choices:
                continue
            if arm.below is not None and arm.carries_lr:
                choices[arm.name] = choices[arm.below]
                continue
            grids = arm.grids
            if arm.below is not None:
                grids = {tuned: _centred(grid, choices[arm.below].lr) for tuned, grid in grids.items()}
            runs = [Run(arm.name, "tune", lr, self.tuning_seed, tuned) for tuned, grid in grids.items() for lr in grid]
            if len(runs) == 1:
                choices[arm.name] = Choice(runs[0].lr, runs[0].tuned)
            else:
                wave += runs

        seen: dict[Run, float] = {}
        for _ in range(self.extend + 1):
            yield wave
            seen |= {run: results[run] for run in wave}
            wave = [
                Run(name, "tune", lr, self.tuning_seed, tuned)
                for name, curves in _curves(seen).items()
                for tuned, curve in curves.items()
                if (lr := self._next_lr(curve))
            ]
            if not wave:
                break
        for name, curves in _curves(seen).items():
            tuned = min(curves, key=lambda tuned: min(curves[tuned].values()))
            choose = tuning.fitted_lr if self.fit else tuning.best_lr
            choices[name] = Choice(choose(curves[tuned]), tuned)

    def _next_lr(self, curve: Curve) -> float | None:
        if len(curve) < 2:
            return None
        lr = tuning.next_lr(curve) if self.fit else tuning.beyond_edge(curve)
        return None if lr in curve else lr

    def _undecided(self, results: Results) -> set[str]:
        """With their baselines. More seeds would not help an arm that has failed, or that always diverges."""
        failed = {run.arm for run, loss in results.items() if math.isnan(loss)}
        sound = {run.arm for run, loss in results.items() if run.stage == "confirm" and math.isfinite(loss)} - failed
        found, undecided = self._first_verdicts(results), set()
        for arm in self.arms:
            if arm.name not in found or not {arm.name, arm.baseline} <= sound:
                continue
            if found[arm.name].verdict not in DECIDED and not found[arm.name].same_as:
                undecided |= {arm.name, arm.baseline}
        return undecided

    def _seeds_to_replicate(self, results: Results) -> dict[str, int]:
        """Each winner gets as many seeds as it took to win, and so does its baseline."""
        found, counts = self._first_verdicts(results), defaultdict[str, int](int)
        for arm in self.arms:
            if arm.name in found and found[arm.name].verdict == "better":
                for name in arm.baseline, arm.name:
                    counts[name] = max(counts[name], found[arm.name].pairs)
        return counts

    def verdicts(self, results: Results) -> dict[str, Difference]:
        """For each arm but the baselines."""
        found = self._first_verdicts(results)
        if self.replicate_from is not None:
            winners = {name for name, difference in found.items() if difference.verdict == "better"}
            for name, second in self._judge(results, "replicate", winners, looks=[]).items():
                second.first, found[name] = found[name], second
        cells = len({arm.baseline for arm in self.arms})
        lrs = {run.arm: run.lr for run in results if run.stage == "confirm"}
        for name, difference in found.items():
            difference.lr = lrs.get(name)
            if cells > 1:
                difference.holds_over_cells = holds_over(cells, difference, self.margin)
        return found

    def _first_verdicts(self, results: Results) -> dict[str, Difference]:
        found = self._judge(results, "confirm", {arm.name for arm in self.arms}, self.looks)
        for name, twin in self._twins(_losses(results, "confirm")).items():
            found[name].verdict, found[name].same_as = "no verdict", twin
        return found

    def _judge(self, results: Results, stage: str, names: set[str], looks: list[int]) -> dict[str, Difference]:
        losses, found = _losses(results, stage), dict[str, Difference]()
        choices = {run.arm: Choice(run.lr, run.tuned) for run in results if run.stage == stage}
        regret_of = partial(_regret, _curves(results), choices)
        for baseline in dict.fromkeys(arm.baseline for arm in self.arms):
            cell = [baseline, *(arm.name for arm in self.arms if arm.baseline == baseline and arm.name in names)]
            found |= judge({name: losses[name] for name in cell}, baseline, self.margin, looks, regret_of)
        return found

    def _twins(self, losses: dict[str, Losses]) -> dict[str, str]:
        """Arms whose results are another's to the last bit. One of the two is not what its name says."""
        twins: dict[str, str] = {}
        for arm in self.arms:
            for other in self.arms:
                if arm.name in (arm.baseline, other.name, *twins) or not _same(losses[arm.name], losses[other.name]):
                    continue
                if arm.baseline == other.baseline or _same(losses[arm.baseline], losses[other.baseline]):
                    twins[arm.name] = other.name
        return twins

    def smallest_gap(self, results: Results) -> float | None:
        """The gap that the median comparison will find four times in five, if it takes all the seeds that it may.

        It is None until every arm has results for the first few seeds.
        """
        losses, first = _losses(results, "confirm"), min(FIRST_SEEDS, self.looks[0])
        if any(len(losses[arm.name]) < first for arm in self.arms):
            return None
        gaps = []
        for name, found in self._judge(results, "confirm", set(losses), looks=[]).items():
            if found.error:
                baseline = next(arm.baseline for arm in self.arms if arm.name == name)
                family = sum(arm.baseline == baseline for arm in self.arms) - 1
                gaps.append(found.detectable_with(self.looks[-1], sidak(look_shares(self.looks)[-1] * ALPHA, family)))
        return sorted(gaps)[len(gaps) // 2] if gaps else None


def _centred(grid: list[float], lr: float) -> list[float]:
    """`lr`, and a step of the grid to either side of it."""
    if len(grid) == 1:
        return grid
    step = grid[1] / grid[0]
    return [tuning.rounded(lr / step), lr, tuning.rounded(lr * step)]


def _curves(results: Results) -> dict[str, dict[str, Curve]]:
    """The tuning runs, by arm and then by combination of options. An arm with a failed one is left out."""
    curves: dict[str, dict[str, Curve]] = defaultdict(lambda: defaultdict(dict))
    failed = {run.arm for run, loss in results.items() if run.stage == "tune" and math.isnan(loss)}
    for run, loss in results.items():
        if run.stage == "tune" and run.arm not in failed:
            curves[run.arm][run.tuned][run.lr] = loss
    return curves


def _losses(results: Results, stage: str) -> dict[str, Losses]:
    losses: dict[str, Losses] = defaultdict(dict)
    for run, loss in results.items():
        if run.stage == stage:
            losses[run.arm][run.seed] = loss if math.isfinite(loss) else None
    return losses


def _regret(curves: dict[str, dict[str, Curve]], choices: dict[str, Choice], arm: str, noise: float) -> Regret:
    searched, (lr, tuned) = curves[arm], choices[arm]
    of_options = tuning.option_regret([min(curve.values()) for curve in searched.values()], noise)
    if len(searched.get(tuned, {})) < 2:  # the LR was given, and the verdict is about that LR
        return of_options
    of_lr = tuning.lr_regret(searched[tuned], lr, noise)
    return Regret(of_lr.mean + of_options.mean, of_lr.variance + of_options.variance)


def _same(first: Losses, second: Losses) -> bool:
    shared = first.keys() & second.keys()
    return any(first[seed] is not None for seed in shared) and all(first[seed] == second[seed] for seed in shared)
