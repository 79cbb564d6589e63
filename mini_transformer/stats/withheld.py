"""The reasons for which an arm gets no verdict."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from mini_transformer.config.schema import MATCH_TOLERANCE
from mini_transformer.errors import Note
from mini_transformer.stats.arm import Arm
from mini_transformer.stats.search import Results, failed_searches, gain_curves, tuning_curves
from mini_transformer.stats.tuning import next_gain, open_side
from mini_transformer.stats.verdicts import NO_VERDICT, Difference, Losses


def withhold(
    gap: Difference, arm: Arm, against: Arm, losses: Mapping[str, Losses], further: Iterable[Note] = ()
) -> None:
    """Takes the verdict away if there is a reason to. The figures stay, as a description of the runs."""
    reasons = [*arm.faults, *against.faults, *_sizes(arm, against), *_results(gap, arm, against, losses), *further]
    # A search that failed is the cause of other reasons, such as too few seeds.
    if note := min(reasons, key=lambda note: note.code != "search_failed", default=None):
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


def faults_of_searches(results: Results, lucky: Results) -> dict[str, list[Note]]:
    """Returns each arm's reasons. `lucky` has the tuning runs that misled a search, and still do."""
    faults = defaultdict(list)
    for name in failed_searches(results):
        fact = f"A tuning run of {name} failed, so its search is not complete."
        faults[name].append(Note("search_failed", fact, "Mend the cause, and repeat the command to try it again."))
    curves, by_gain = tuning_curves(results), gain_curves(results)
    for name, tuned in {run.arm: run.tuned for run in results if run.stage == "confirm"}.items():
        if side := open_side(curves[name].get(tuned, {})):
            fact = f"The best LR of {name} is the {side} that was tried, so a better one may lie beyond."
            faults[name].append(Note("lr_at_edge", fact, "Move study.lrs that way, or raise study.extend."))
        if beyond := next_gain(by_gain[name].losses):
            fact = f"The loss of {name} was still falling at the last gain that was tried."
            faults[name].append(Note("gain_at_edge", fact, f"Add {beyond:g} to study.tune.ffn.gain."))
    for run in lucky:
        fact = f"The seeds of {run.arm} did clearly worse than a tuning run at another LR, so its LR is in doubt."
        faults[run.arm].append(Note("lucky_tuning", fact, "Start from lower study.lrs, or tune on another seed."))
    return faults
