"""An arm, and the reasons for which it may get no verdict. Every way of judging ends in `withhold`."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from mini_transformer.analysis.search import Search
from mini_transformer.analysis.tuning import LossByLR, open_side
from mini_transformer.analysis.verdicts import NO_VERDICT, Difference, Losses
from mini_transformer.config.schema import MATCH_TOLERANCE
from mini_transformer.errors import Note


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
