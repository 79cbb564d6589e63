"""The design of a study: from the results so far, the runs to make next, and each arm's verdict or the reason for none.

It knows no folders, processes or torch. Built-in training, a user's function and the simulations all drive it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from mini_transformer.errors import Note
from mini_transformer.stats import tuning
from mini_transformer.stats.arm import Arm
from mini_transformer.stats.search import (
    Choice,
    PlannedRun,
    Results,
    Search,
    failed_searches,
    gain_curves,
    has_ended,
    lucky_runs,
    regret,
    tuning_curves,
)
from mini_transformer.stats.tuning import Regret
from mini_transformer.stats.verdicts import (
    ALPHA,
    Difference,
    Losses,
    family_size,
    holds_over,
    judge,
    look_shares,
    sidak,
)
from mini_transformer.stats.withheld import control_not_beaten, faults_of_searches, withhold

FIRST_SEEDS = 3  # after which the design says how small a gap it will find
USUAL_SHARE = 0.6  # of the seeds that it may take after its first look, an arm takes about this share
MOST_REFITS = 2  # times that an arm's search is redone, if its seeds show it to be wrong
Gaps = dict[tuple[str, str], Difference]  # by an arm, and the arm that it is compared with


class Course(NamedTuple):
    """How far the results take a study."""

    next_runs: list[PlannedRun]  # those that can be made now, in any order; there are none when the study is over
    standing: Results  # those that the verdicts rest on, without the runs that a wrong search led to
    lucky: Results  # each tuning run that misled a search, with the loss that stands for its own


@dataclass(frozen=True)
class Design:
    arms: Sequence[Arm]
    looks: list[int]  # the seed counts at which verdicts are drawn
    margin: float | None = None
    tuning_seed: int = 0  # the seeds after it confirm
    replicate_from: int | None = None  # the first seed on which winners are repeated; None: they are not
    all_pairs: bool = False  # every arm of a cell is compared with every other
    counts: bool = False  # the results after tuning are counts of events

    @property
    def confirming_seeds(self) -> range:
        return range(self.tuning_seed + 1, self.tuning_seed + self.looks[-1] + 1)

    def least_runs(self, arm: Arm) -> int:
        """Counts an arm's runs if its search is as short as can be, and the first look decides."""
        return arm.is_searched * arm.search.runs_at_least() + bool(arm.timing_error) + self.looks[0]

    def most_runs(self, arm: Arm) -> int:
        """Counts the most runs that an arm can have, before any replication."""
        return arm.is_searched * arm.search.runs_at_most() + bool(arm.timing_error) + self.looks[-1]

    def likely_runs(self, arm: Arm) -> int:
        """Each further look takes more seeds, and often one more tuning run for the LR and one for the gain."""
        curves = arm.is_searched * (1 + bool(arm.search.gains))
        further = self.looks[-1] - self.looks[0] + curves * (len(self.looks) - 1)
        return min(self.least_runs(arm) + round(USUAL_SHARE * further), self.most_runs(arm))

    def follow(self, results: Results) -> Course:
        """The course follows from the results alone, so a study that was stopped ends the same.

        If an arm's seeds show that a lucky tuning run misled its search, that run takes their loss, and the design is
        followed again from its start. Whatever does not depend on the run is asked for again, and is there already.
        """
        lucky: dict[PlannedRun, float] = {}
        while True:
            seen: dict[PlannedRun, float] = {}
            for wave in self._waves(seen):
                keys = [*wave, *(run.validation for run in wave if run.stage == "confirm")]
                seen |= {run: lucky.get(run, results[run]) for run in keys if run in results}
                if missing := [run for run in wave if run not in results]:
                    return Course(missing, seen, lucky)
                refits = Counter(run.arm for run in lucky)
                found = {run: loss for run, loss in self._lucky_runs(seen).items() if refits[run.arm] < MOST_REFITS}
                if found:
                    lucky |= found
                    break
            else:
                return Course([], seen, lucky)

    def _lucky_runs(self, results: Results) -> Results:
        cells = ({arm.name for arm in self.arms if arm.baseline == baseline} for baseline in self._baselines)
        return {run: loss for cell in cells for run, loss in lucky_runs(results, cell).items()}

    def _waves(self, seen: Results) -> Iterator[list[PlannedRun]]:
        """The caller adds each wave's results to `seen`, before it asks for the next."""
        choices: dict[str, Choice] = {}
        for rung in self._rungs():
            yield from self._tune(rung, seen, choices)

        def run(arm: str, stage: str, seed: int) -> PlannedRun:
            lr, tuned, gain = choices[arm]
            return PlannedRun(arm, stage, lr, seed, tuned, gain)

        going, seeds = list(choices), self.confirming_seeds
        halved = [run(arm.name, "halve", seeds[0]) for arm in self.arms if arm.timing_error and arm.name in choices]
        for count in self.looks:
            yield [run(arm, "confirm", seed) for seed in seeds[:count] for arm in going] + halved
            if len(self.looks) > 1:
                while further := self._further_tuning(seen, choices):
                    yield further
                going = self._arms_in(self._undecided(seen))

        if self.replicate_from is not None:
            yield [run(arm, "replicate", seed) for seed, arm in self._replications(seen, self.replicate_from)]

    def _rungs(self) -> list[list[Arm]]:
        """The arms in the order in which they can be tuned. Without a ladder, all can be tuned at once."""
        heights: dict[str | None, int] = {None: -1}
        rungs = defaultdict(list)
        for arm in self.arms:
            heights[arm.name] = heights[arm.below] + 1
            rungs[heights[arm.name]].append(arm)
        return list(rungs.values())

    def _tune(self, arms: list[Arm], seen: Results, choices: dict[str, Choice]) -> Iterator[list[PlannedRun]]:
        """Adds each arm's choice to `choices`. An arm with a failed run gets none, rather than a lesser search."""
        searches: dict[str, Search] = {}
        for arm in arms:
            if arm.below is not None and arm.below not in choices:
                continue
            if arm.below is not None and arm.carries_lr:
                choices[arm.name] = choices[arm.below]._replace(lr=choices[arm.below].lr * arm.lr_factor)
            elif only := arm.search.only_choice:
                choices[arm.name] = only
            elif arm.below is not None:
                grids = {tuned: _centred(grid, choices[arm.below].lr) for tuned, grid in arm.search.grids.items()}
                searches[arm.name] = replace(arm.search, grids=grids)
            else:
                searches[arm.name] = arm.search

        curves, by_gain = tuning_curves(seen), gain_curves(seen)
        while wave := [
            PlannedRun(name, "tune", lr, self.tuning_seed, tuned, gain)
            for name, search in searches.items()
            for lr, tuned, gain in search.next_trials(curves[name], by_gain[name])
        ]:
            yield wave
            curves, by_gain, failed = tuning_curves(seen), gain_curves(seen), failed_searches(seen)
            searches = {name: search for name, search in searches.items() if name not in failed}
        choices |= {name: search.choice(curves[name], by_gain[name]) for name, search in searches.items()}

    def _further_tuning(self, results: Results, choices: dict[str, Choice]) -> list[PlannedRun]:
        """Where tuning holds an interval open more than the seeds do, one more run on each curve narrows it most.

        It tells how good the choice is, and does not move it.
        """
        held = [pair for pair, gap in self._undecided(results).items() if gap.tuning_error**2 > gap.error**2 / 2]
        curves, by_gain, names = tuning_curves(results), gain_curves(results), self._arms_in(held)
        return [
            PlannedRun(arm.name, "tune", lr, self.tuning_seed, tuned, gain)
            for arm in self.arms
            if arm.name in names and arm.is_searched
            for lr, tuned, gain in arm.search.further_trials(curves[arm.name], by_gain[arm.name], choices[arm.name])
        ]

    def _undecided(self, results: Results) -> Gaps:
        """More seeds would not help an arm that has failed, that always diverges, or whose verdict is withheld."""
        failed = {run.arm for run, loss in results.items() if run.stage == "confirm" and not has_ended(loss)}
        sound = {run.arm for run, loss in results.items() if run.stage == "confirm" and math.isfinite(loss)} - failed
        return {
            pair: gap
            for pair, gap in self._first_gaps(results).items()
            if (gap.verdict == "inconclusive" or gap.pairs < 2) and sound.issuperset(pair)
        }

    def _arms_in(self, pairs: Collection[tuple[str, str]]) -> list[str]:
        return [arm.name for arm in self.arms if any(arm.name in pair for pair in pairs)]

    def _replications(self, results: Results, first_seed: int) -> list[tuple[int, str]]:
        """Each winner gets as many seeds as it took to win, and so does its baseline. It gets no second try."""
        found, runs = self._first_gaps(results), []
        for arm in self.arms:
            if (gap := found.get((arm.name, arm.baseline))) and gap.verdict == "better":
                seeds = arm.replicated_on or range(first_seed, first_seed + gap.pairs)
                runs += [(seed, name) for seed in seeds for name in (arm.baseline, arm.name)]
        return sorted(dict.fromkeys(runs), key=lambda run: run[0])

    def verdicts(self, results: Results) -> dict[str, Difference]:
        """Compares each arm with its baseline."""
        return {name: gap for (name, other), gap in self.gaps(results).items() if other in self._baselines}

    @property
    def _baselines(self) -> list[str]:
        return list(dict.fromkeys(arm.baseline for arm in self.arms))

    def gaps(self, results: Results) -> Gaps:
        """The same for every pair that is compared. Only a win over the baseline is repeated."""
        found = self._first_gaps(results)
        if self.replicate_from is not None:
            wins = [pair for pair, gap in found.items() if gap.verdict == "better" and pair[1] in self._baselines]
            for pair, second in self._judge(results, "replicate", {name for name, _ in wins}, looks=[]).items():
                second.first, found[pair] = found[pair], second
        cells = len(self._baselines)
        lrs = {run.arm: run.lr for run in results if run.stage == "confirm"}
        for (name, _), difference in found.items():
            difference.lr = lrs.get(name)
            if cells > 1:
                difference.holds_over_cells = holds_over(cells, difference, self.margin)
        return found

    def _first_gaps(self, results: Results) -> Gaps:
        return self._judge(results, "confirm", {arm.name for arm in self.arms}, self.looks)

    def _judge(self, results: Results, stage: str, names: set[str], looks: list[int]) -> Gaps:
        losses, curves, by_gain = _losses(results, stage), tuning_curves(results), gain_curves(results)
        choices = {run.arm: Choice(run.lr, run.tuned, run.gain) for run in results if run.stage == stage}
        twins, timing_variances = self._twins(losses), self._timing_variances(results)
        further_looks = {arm.name: arm.further_looks for arm in self.arms if stage == "confirm"}
        arms = {arm.name: arm for arm in self.arms}
        faults = faults_of_searches(results, self._lucky_runs(results))

        def regret_of(name: str, noise: float) -> Regret:
            source, factor = arms[name].tuned_as, arms[name].lr_factor
            choice = choices[name]._replace(lr=choices[name].lr / factor)
            mean, variance = Regret() if self.counts else regret(curves[source], by_gain[source], choice, noise, factor)
            return Regret(mean, variance + timing_variances.get(name, 0))

        found: Gaps = {}
        all_pairs = self.all_pairs and stage == "confirm"
        for baseline in self._baselines:
            others = [arm.name for arm in self.arms if arm.baseline == baseline != arm.name and arm.name in names]
            cell, too_short = [baseline, *others], list[Note]()
            table = {name: losses[name] for name in cell}
            for place, against in enumerate(cell[:-1] if all_pairs else [baseline]):
                gaps = judge(table, against, self.margin, looks, regret_of, further_looks, all_pairs, self.counts)
                if against == baseline:
                    too_short = list(control_not_beaten(gaps, arms, baseline))
                for name, gap in gaps.items():
                    # A count may well be the same on every seed, or in two arms.
                    gap.same_as = None if self.counts else twins.get(name)
                    further = [*too_short, *faults[arms[name].tuned_as], *faults[arms[against].tuned_as]]
                    withhold(gap, arms[name], arms[against], {} if self.counts else losses, further)
                found |= {(name, against): gaps[name] for name in cell[place + 1 :]}
        return found

    def _timing_variances(self, results: Results) -> Mapping[str, float]:
        """A run of half the steps tells what the error in an arm's steps is worth in loss."""
        errors, variances = {arm.name: arm.timing_error for arm in self.arms}, {}
        for run, loss in results.items():
            if run.stage == "halve":
                slope = (loss - results[run._replace(stage="confirm")]) / math.log(2)
                variances[run.arm] = (slope * errors[run.arm]) ** 2 if math.isfinite(slope) else 0.0
        return variances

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
        for (name, _), found in self._judge(results, "confirm", set(losses), looks=[]).items():
            if found.error:
                baseline = next(arm.baseline for arm in self.arms if arm.name == name)
                family = family_size(sum(arm.baseline == baseline for arm in self.arms), self.all_pairs)
                gaps.append(found.detectable_with(self.looks[-1], sidak(look_shares(self.looks)[-1] * ALPHA, family)))
        return sorted(gaps)[len(gaps) // 2] if gaps else None


def _centred(grid: list[float], lr: float) -> list[float]:
    """`lr`, and a step of the grid to either side of it."""
    if len(grid) == 1:
        return grid
    step = grid[1] / grid[0]
    return [tuning.rounded(lr / step), lr, tuning.rounded(lr * step)]


def _losses(results: Results, stage: str) -> dict[str, Losses]:
    losses: dict[str, Losses] = defaultdict(dict)
    for run, loss in results.items():
        if run.stage == stage:
            losses[run.arm][run.seed] = loss if math.isfinite(loss) else None
    return losses


def _same(first: Losses, second: Losses) -> bool:
    shared = first.keys() & second.keys()
    return any(first[seed] is not None for seed in shared) and all(first[seed] == second[seed] for seed in shared)
