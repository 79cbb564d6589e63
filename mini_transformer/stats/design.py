"""The design of a study: from the results so far, the runs to make next, and each arm's verdict or the reason for none.

It knows no folders, processes or torch. Built-in training, a user's function and the simulations all drive it.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from mini_transformer.config.schema import MATCH_TOLERANCE
from mini_transformer.errors import Note
from mini_transformer.stats import tuning
from mini_transformer.stats.search import Choice, PlannedRun, Results, Search, failed_searches, regret, tuning_curves
from mini_transformer.stats.tuning import LossByLR, Regret, open_side
from mini_transformer.stats.verdicts import (
    ALPHA,
    NO_VERDICT,
    Difference,
    Losses,
    family_size,
    holds_over,
    judge,
    look_shares,
    sidak,
)

FIRST_SEEDS = 3  # after which the design says how small a gap it will find
Gaps = dict[tuple[str, str], Difference]  # by an arm, and the arm that it is compared with


@dataclass
class Arm:
    """One of the things that a study compares."""

    name: str
    baseline: str  # the arm that it is compared with; a baseline names itself
    search: Search = Search()
    below: str | None = None  # the arm whose LR its search starts from: itself one rung down, or in the main cell
    carries_lr: bool = False  # it takes that arm's LR without a search
    timing_error: float = 0.0  # the standard error of the log of its steps, if those were timed
    further_looks: int = 0  # how many earlier studies showed its gap on these seeds, under other looks
    replicated_on: Sequence[int] = ()  # the seeds on which an earlier study repeated its win
    # The rest is what its runs show beyond their results.
    faults: Sequence[Note] = ()  # each withholds every verdict that it takes part in
    size: float | None = None  # over the size that it was to be matched to; None if nothing was to be matched
    parts_size: float = 0.0  # what its norms and attention add to the baseline's parameters
    control_of: str | None = None  # what it does without, if it is a control that ought to lose

    @property
    def is_searched(self) -> bool:
        return not (self.carries_lr or self.search.only_choice)


def withhold(
    gap: Difference, arm: Arm, against: Arm, losses: Mapping[str, Losses], further: Iterable[Note] = ()
) -> None:
    """Takes the verdict away if there is a reason to. The figures stay, as a description of the runs."""
    reasons = itertools.chain(
        arm.faults, against.faults, _sizes(arm, against), _results(gap, arm, against, losses), further
    )
    if note := next(reasons, None):
        gap.verdict, gap.note = NO_VERDICT, note


def _sizes(arm: Arm, against: Arm) -> Iterator[Note]:
    if arm.size and against.size and abs(change := arm.size / against.size - 1) > MATCH_TOLERANCE:
        yield Note(
            "not_matched",
            f"The FFN of {arm.name} could not be matched to that of {against.name}: its size is {change:+.1%} off.",
            "Let its width take finer steps, or choose the size yourself with ffn.hidden or ffn.match=none.",
        )
    if abs(added := arm.parts_size - against.parts_size) > MATCH_TOLERANCE:
        yield Note(
            "larger_parts",
            f"Its norm or attention gives {arm.name} {added:+.1%} non-embedding parameters against {against.name}.",
            "Add `resize: true` to the arm, or choose its size with ffn.ratio or ffn.match=none.",
        )


def _results(gap: Difference, arm: Arm, against: Arm, losses: Mapping[str, Losses]) -> Iterator[Note]:
    if gap.same_as:
        fact = f"{arm.name} has the same result as {gap.same_as} on every seed."
        yield Note("twin", fact, "Check that they differ as you meant, and that the metric can tell them apart.")
    if gap.pairs < 2:
        fact = f"It takes two seeds on which both {arm.name} and {against.name} finished."
        yield Note("too_few_seeds", fact, "Add seeds, or mend the runs.")
    for name in arm.name, against.name:
        if len(set(losses.get(name, {}).values()) - {None}) == 1:
            fact = f"Every seed gives {name} the same result, so its noise is unknown."
            yield Note("no_noise", fact, "Make its runs use the seed.")


def control_not_beaten(gaps: dict[str, Difference], arms: dict[str, Arm], baseline: str) -> Iterator[Note]:
    for name, gap in gaps.items():
        if arms[name].control_of and not arms[baseline].control_of and gap.verdict != "worse":
            fact = f"Too short to tell: {baseline} does not beat {name}, which has no {arms[name].control_of}."
            yield Note("too_short", fact, "Train for longer, or on more seeds, before ranking FFNs.")


def lr_at_edge(name: str, curve: LossByLR) -> Iterator[Note]:
    if side := open_side(curve):
        fact = f"The best LR of {name} is the {side} that was tried, so a better one may lie beyond."
        yield Note("lr_at_edge", fact, "Move study.lrs that way, or raise study.extend.")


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

    def next_runs(self, results: Results) -> list[PlannedRun]:
        """Those that can be made now, in any order. There are none when the study is over.

        They follow from the results alone, so a study that was stopped ends the same.
        """
        seen: dict[PlannedRun, float] = {}
        for wave in self._waves(seen):
            if missing := [run for run in wave if run not in results]:
                return missing
            seen |= {run: results[run] for run in wave}
        return []

    def _waves(self, seen: Results) -> Iterator[list[PlannedRun]]:
        """The caller adds each wave's results to `seen`, before it asks for the next."""
        choices: dict[str, Choice] = {}
        for rung in self._rungs():
            yield from self._tune(rung, seen, choices)

        def run(arm: str, stage: str, seed: int) -> PlannedRun:
            return PlannedRun(arm, stage, choices[arm].lr, seed, choices[arm].tuned)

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
                choices[arm.name] = choices[arm.below]
            elif only := arm.search.only_choice:
                choices[arm.name] = only
            elif arm.below is not None:
                grids = {tuned: _centred(grid, choices[arm.below].lr) for tuned, grid in arm.search.grids.items()}
                searches[arm.name] = replace(arm.search, grids=grids)
            else:
                searches[arm.name] = arm.search

        curves = tuning_curves(seen)
        while wave := [
            PlannedRun(name, "tune", lr, self.tuning_seed, tuned)
            for name, search in searches.items()
            for lr, tuned in search.next_trials(curves[name])
        ]:
            yield wave
            curves, failed = tuning_curves(seen), failed_searches(seen)
            searches = {name: search for name, search in searches.items() if name not in failed}
        choices |= {name: search.choice(curves[name]) for name, search in searches.items()}

    def _further_tuning(self, results: Results, choices: dict[str, Choice]) -> list[PlannedRun]:
        """Where tuning holds an interval open more than the seeds do, one more run on each curve narrows it most.

        It tells how good the chosen LR is, and does not move it.
        """
        held = [pair for pair, gap in self._undecided(results).items() if gap.tuning_error**2 > gap.error**2 / 2]
        curves, names = tuning_curves(results), set(self._arms_in(held)) - failed_searches(results)
        return [
            PlannedRun(arm.name, "tune", lr, self.tuning_seed, choices[arm.name].tuned)
            for arm in self.arms
            if arm.name in names and arm.is_searched
            if (lr := arm.search.further_lr(curves[arm.name], choices[arm.name]))
        ]

    def _undecided(self, results: Results) -> Gaps:
        """More seeds would not help an arm that has failed, that always diverges, or whose verdict is withheld."""
        failed = {run.arm for run, loss in results.items() if run.stage == "confirm" and math.isnan(loss)}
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
        losses, curves = _losses(results, stage), tuning_curves(results)
        choices = {run.arm: Choice(run.lr, run.tuned) for run in results if run.stage == stage}
        twins, timing_variances = self._twins(losses), self._timing_variances(results)
        further_looks = {arm.name: arm.further_looks for arm in self.arms if stage == "confirm"}
        arms = {arm.name: arm for arm in self.arms}
        at_edge = {name: list(lr_at_edge(name, curves[name].get(choices[name].tuned, {}))) for name in choices}

        def regret_of(arm: str, noise: float) -> Regret:
            mean, variance = Regret() if self.counts else regret(curves[arm], choices[arm], noise)
            return Regret(mean, variance + timing_variances.get(arm, 0))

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
                    further = [*too_short, *at_edge.get(name, []), *at_edge.get(against, [])]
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
