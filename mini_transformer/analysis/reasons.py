"""When an arm gets `no verdict`, why, and what to do about it. Every way of judging ends in `withhold`."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from mini_transformer.analysis.verdicts import NO_VERDICT, Difference, Losses

SIZE_TOLERANCE = 0.05
TOO_SHORT = "Too short to tell"


@dataclass(frozen=True)
class Evidence:
    """What is known of an arm. The defaults are for results that came without any of it."""

    name: str
    losses: Losses = field(default_factory=dict)
    same_as: str | None = None  # an arm that has the very same results
    open_side: str | None = None  # `lowest` or `highest`, if that LR of those tried was the best
    size: float | None = None  # over the size that it was to be matched to; None if nothing was to be matched
    parts_size: float = 0.0  # what its norms and attention add to the baseline's parameters, unless a size was chosen
    ignores_width: bool = False
    control_kind: str | None = None  # what a control does without
    short_log: str | None = None  # a log that ends well before the others
    changed_file: str | None = None  # a file that its code read, and that was not the same in all of its runs


def withhold(
    found: dict[str, Difference], arms: dict[str, Evidence], baseline: str, too_short: str | None = None
) -> dict[str, Difference]:
    """For the arms of one cell. An arm keeps its figures, which are then no more than a description of its runs."""
    for name, difference in found.items():
        if reason := next(_reasons(difference, arms[name], arms[baseline], too_short), None):
            difference.verdict, difference.reason = NO_VERDICT, reason
        difference.same_as = arms[name].same_as
    return found


def why_too_short(found: dict[str, Difference], arms: dict[str, Evidence], baseline: str) -> str | None:
    for name, difference in found.items():
        if arms[name].control_kind and not arms[baseline].control_kind and difference.verdict != "worse":
            return (
                f"{TOO_SHORT}: {baseline} does not beat {name}, which has no {arms[name].control_kind}. "
                "Train for longer, or on more seeds, before ranking FFNs."
            )
    return None


def _reasons(found: Difference, arm: Evidence, baseline: Evidence, too_short: str | None) -> Iterator[str]:
    """Each states its fact in the first sentence, which is all that a paper's table shows."""
    for one in arm, baseline:
        if one.short_log:
            yield (
                f"{one.short_log} ends well before the other logs, so that run is lost. Finish it, or if runs are "
                "meant to differ in length, give a pattern that matches only the final result."
            )
        if one.changed_file:
            yield f"{one.changed_file} changed while the runs of {one.name} were reading it. Repeat the study."
        if one.ignores_width:
            yield (
                f"{one.name} ignores `hidden`, so its size cannot be matched. Build it from that width, "
                "or set ffn.match=none to judge it at the size that it has."
            )
    if arm.size and baseline.size and abs(change := arm.size / baseline.size - 1) > SIZE_TOLERANCE:
        yield (
            f"The FFN of {arm.name} could not be matched to that of {baseline.name}: its size is {change:+.1%} off. "
            "Let its width take finer steps, or choose the size yourself with ffn.hidden or ffn.match=none."
        )
    if abs(added := arm.parts_size - baseline.parts_size) > SIZE_TOLERANCE:
        yield (
            f"Its norm or attention gives {arm.name} {added:+.1%} non-embedding parameters against "
            f"{baseline.name}. Add `resize: true` to the arm, or choose its size with ffn.ratio or ffn.match=none."
        )
    if arm.same_as:
        yield (
            f"{arm.name} has the same result as {arm.same_as} on every seed. "
            "Check that they differ as you meant, and that the metric can tell them apart."
        )
    if found.pairs < 2:
        yield f"It takes two seeds on which both {arm.name} and {baseline.name} finished. Add seeds, or mend the runs."
    for one in arm, baseline:
        if len(set(one.losses.values()) - {None}) == 1:
            yield f"Every seed gives {one.name} the same result, so its noise is unknown. Make its runs use the seed."
    if too_short:
        yield too_short
    for one in arm, baseline:
        if one.open_side:
            yield (
                f"The best LR of {one.name} is the {one.open_side} that was tried, so a better one may lie beyond. "
                "Move study.lrs that way, or raise study.extend."
            )
