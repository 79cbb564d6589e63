"""The report's answer, in sentences."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from decimal import ROUND_CEILING, Context

from mini_transformer.report.arms import StoredArm
from mini_transformer.report.derived import Ladder, Pair, compared_pairs
from mini_transformer.report.judged import JudgedStudy
from mini_transformer.report.load import Comparison
from mini_transformer.stats.verdicts import DECIDED, MOST_SEEDS, NO_VERDICT, Difference

FEW_ARMS = 4
PHRASES = {
    "better": "Better than",
    "worse": "Worse than",
    "equivalent": "Equivalent to",
    "inconclusive": "Not shown to differ from",
    NO_VERDICT: "No verdict against",
}


def headline(study: Comparison) -> str:
    if study.reasons and all(arm.difference.verdict in (NO_VERDICT, "baseline") for arm in study.arms):
        reason = next(iter(study.reasons))
        return str(reason) if reason.code == "too_short" else f"No verdict: {reason}"
    if study.ladder:
        answer = _ladder_headline(study.ladder)
    elif len(study.baselines) > 1 and study.baseline.cell == study.main_cell:
        answer = "\n".join(_checked(*cells) for cells in compared_pairs(study).values() if len(cells) > 1)
    elif len(study.baselines) > 1:
        challengers = [arms for label, arms in study.by_label.items() if label != study.baseline.label]
        answer = " ".join(_across(arms, study) for arms in challengers)
    else:
        answer = " ".join(_by_verdict(study))
    if not answer:
        answer = f"No verdict: that takes an arm beside {study.baseline.label}."
    return f"On {study.metric_name}: {answer}" if not study.record.metric.is_loss else answer


def _by_verdict(study: Comparison) -> Iterator[str]:
    """Lists the arms by their verdict against the baseline, and then against the others if there are few."""
    opponents = list(dict.fromkeys(against for _, against in study.gaps))
    for against in opponents if len(study.arms) <= FEW_ARMS else opponents[:1]:
        for verdict, phrase in PHRASES.items():
            if names := [arm for (arm, other), gap in study.gaps.items() if (other, gap.verdict) == (against, verdict)]:
                yield f"{phrase} {against}: {', '.join(names)}."


def _checked(main: Pair, *checks: Pair) -> str:
    """Where the main cell's verdict holds, reverses or is open, and where the gap is of another size."""
    verdict, cells = main.gap.verdict, defaultdict(list)
    for check in checks:
        found = check.gap.verdict
        if found not in DECIDED:
            cells["is open" if found == "inconclusive" else "is withheld"].append(check.cell)
        elif {found, verdict} == {"better", "worse"}:
            cells["reverses"].append(check.cell)
        else:
            cells["holds" if found == verdict else f"becomes {found}"].append(check.cell)
    opening = "has no verdict against" if verdict == NO_VERDICT else f"is {PHRASES[verdict].lower()}"
    holding_first = sorted(cells.items(), key=lambda found: found[0] != "holds")
    outcomes = "; ".join(f"{how} in {_listed(names)}" for how, names in holding_first)
    differing = [check.cell for check in checks if check.differs_from_main]
    size = f"differs from the main one in {_listed(differing)}" if differing else "is not shown to differ between cells"
    return f"{main.variant} {opening} {main.against}: that {outcomes}; and the gap {size}."


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def table_notes(study: Comparison) -> list[str]:
    """The fact of each reason and caution. Their advice is for the author, and not for the paper."""
    reasons = [f"No verdict on {', '.join(arms)}. {reason.fact}" for reason, arms in study.reasons.items()]
    return reasons + [note.fact for note in study.notes]


def withheld(study: JudgedStudy) -> list[str]:
    """Each reason once, with the arms that it leaves without a verdict."""
    return [f"No verdict on {', '.join(names)}. {reason}" for reason, names in study.reasons.items()]


def over_all_cells(study: Comparison) -> list[str]:
    """A sentence on the verdicts that stand at 5% with all the cells as one family. It is empty with one cell."""
    decided = [arm for arm in study.arms if arm.difference.holds_over_cells is not None]
    if not decided:
        return []
    cells = f"all {len(study.baselines)} {'rungs' if study.record.ladder else 'cells'}"
    holding = [f"{arm.name} is {arm.difference.verdict}" for arm in decided if arm.difference.holds_over_cells]
    if not holding:
        return [f"None of these verdicts holds at 5% over {cells} together."]
    if len(holding) == len(decided):
        return [f"Every verdict also holds at 5% over {cells} together."]
    return [f"Only these verdicts hold at 5% over {cells} together: {'; '.join(holding)}."]


def _across(arms: list[StoredArm], study: Comparison) -> str:
    label, base, cells = arms[0].label, study.baseline.label, defaultdict(list)
    for arm in arms:
        cells[arm.difference.verdict].append(arm.cell)
    every_cell = len(arms) == len({study.record.place(name).cell for name in study.record.arms})
    if len(cells) == 1 and every_cell and (verdict := next(iter(cells))) in DECIDED:
        return f"{label} is {PHRASES[verdict].lower()} {base}, and that holds in all {len(arms)} cells."
    parts = "; ".join(f"{verdict} with {', '.join(names)}" for verdict, names in cells.items())
    if {"better", "worse"} <= set(cells):
        return f"The gap between {label} and {base} changes sign: {parts}."
    return f"{label} against {base}: {parts}."


def times(value: float | None, low: float | None, high: float | None) -> str:
    """A multiplier with its interval, either end of which may be open."""
    if low is None or high is None:
        return ""
    if low == 0:
        ends = "no bound" if high == math.inf else f"under {high:.2f}"
    else:
        ends = f"over {low:.2f}" if high == math.inf else f"{low:.2f} to {high:.2f}"
    return ends if value is None else f"{value:.2f}x ({ends})"


def _ladder_headline(ladder: Ladder) -> str:
    base = ladder.study.baseline.label
    if not ladder.in_flops.falls:
        return f"No multiplier can be given: the loss of {base} does not fall clearly from each rung to the next."
    return " ".join(_worth(label, ladder) for label in ladder.rungs if label != base)


def _worth(label: str, ladder: Ladder) -> str:
    top, trend = ladder.rungs[label][-1], ladder.trends[label]
    if top.multiplier_low is None:
        return f"{label} has no verdict at the largest size."
    size = "the largest size" if top.d_model == ladder.bases[-1].config.model.d_model else f"width {top.d_model}"
    amount = times(top.multiplier, top.multiplier_low, top.multiplier_high)
    worth = amount.replace(" (", " the compute (") if top.multiplier else f"{amount} times the compute"
    if trend is None or trend[0] == "unclear":
        return f"{label} is worth {worth} at {size}, and its trend with size is unclear."
    gains = any((rung.multiplier_low or 0) > 1 for rung in ladder.rungs[label])
    return f"{label} is worth {worth} at {size}, and its {'gain' if gains else 'multiplier'} {trend[0]} with size."


def ladder_findings(ladder: Ladder) -> Iterator[str]:
    base = ladder.study.baseline.label
    yield from withheld(ladder.study)
    for label, rungs in ladder.rungs.items():
        if trend := ladder.trends[label]:
            yield f"{label}: for each tenfold compute, its multiplier changes by {times(*trend[1])}."
        if label != base and (
            in_time := times(rungs[-1].time_multiplier, rungs[-1].time_multiplier_low, rungs[-1].time_multiplier_high)
        ):
            yield f"{label}: in measured time, its multiplier at width {rungs[-1].d_model} is {in_time}."
        if label != base and (forecast := ladder.multiplier_forecast(label)):
            yield f"{label}: the lower rungs predict {forecast.expected:.2f}x at the top: it is {forecast.found:.2f}x."
    if forecast := ladder.loss_forecast:
        miss = forecast.expected / forecast.found - 1
        yield (
            f"{base}: the lower rungs predict a loss of {forecast.expected:.3f} at the top, "
            f"which has {forecast.found:.3f} (a miss of {miss:+.1%})."
        )
    if ladder.in_flops.falls:
        yield f"Nothing here speaks for runs past {ladder.in_flops.most:.1e} FLOPs, one rung above the largest."


def findings(study: Comparison) -> list[str]:
    """A sentence or two for each arm but the baseline, best first within each cell."""
    arms = [arm for arm in study.best_first if arm.difference.verdict not in ("baseline", NO_VERDICT)]
    return [*(_finding(arm, study) + _first_estimate(arm.difference) for arm in arms), *withheld(study)]


def _first_estimate(found: Difference) -> str:
    if not found.first:
        return ""
    first = format(abs(found.first.diff or 0), digits([found.mean], [(found.low, found.high)]))
    return f" That is on fresh seeds, free of a winner's luck. It had first won by {first}."


def without_probes(study: Comparison) -> list[str]:
    """A sentence on the arms whose FFN was not probed, and one on those whose hidden layer could not be found."""
    probes = {arm.name: arm.example.folder.probes for arm in study.arms if arm.control_kind != "FFN" and arm.finished}
    none = [name for name, rows in probes.items() if not rows]
    partly = [name for name, rows in probes.items() if rows and all(row["sparsity"] is None for row in rows)]
    sentences = [f"There are no probes of {', '.join(none)}."] if none else []
    if partly:
        why = "whose output projection is not an nn.Module"
        sentences.append(f"There are no probes of the hidden layer of {', '.join(partly)}, {why}.")
    return sentences


def _rounded_up(bound: float) -> float:
    """Rounds up to two significant figures."""
    return float(Context(prec=2, rounding=ROUND_CEILING).create_decimal(repr(float(bound))))


def _finding(arm: StoredArm, study: Comparison) -> str:
    found = arm.difference
    assert found.diff is not None and found.low is not None and found.high is not None
    spec = digits([found.mean], [(found.low, found.high)])
    subject = f"mean count of {study.metric_name}" if study.record.metric.is_count else study.metric_name
    side = "lower" if found.diff < 0 else "higher"
    change = f"{subject} is {abs(found.diff):{spec}} {side}"
    if not found.error:
        return f"{arm.name} is {found.verdict}: the difference is {found.diff:+{spec}} on every seed."
    if math.isinf(found.high - found.low):
        return f"{arm.name} is {found.verdict}: its {change}, but that leaves out seeds that one did not finish."
    base, text = study.baselines[arm.cell], f"{arm.name} is {found.verdict}: its"
    if cost := _cost_of_gain_1(arm, found):
        verdict = f"{arm.name} is {PHRASES[found.verdict].lower()} {base.name} at gain {arm.config.ffn.gain:g}."
        text = f"{verdict} At gain 1 it was {cost} worse in tuning. At its best gain, its"
    text += f" {change} (95% interval {found.low:+{spec}} to {found.high:+{spec}})."
    if found.verdict == "equivalent":
        shown = "" if found.low <= 0 <= found.high else f", though it is shown to be {side}"
        text += f" That is within the margin of {study.record.margin:g}{shown}."
    if found.verdict == "inconclusive":
        benefit, harm = (_rounded_up(bound) for bound in (-found.low, found.high))
        if study.record.metric.higher_is_better:
            benefit, harm = harm, benefit
        text += f" So any benefit is under {benefit:g}, and any cost under {harm:g}. {_what_it_would_take(found)}"
    if cost := _cost_of_gain_1(base, found):
        text += f" {base.name} had gain {base.config.ffn.gain:g}, and at gain 1 it was {cost} worse in tuning."
    return text


def _cost_of_gain_1(arm: StoredArm, gap: Difference) -> str | None:
    """What tuning the gain saved the arm, if that is more than twice the gap's standard error."""
    saving = arm.gain_search.saving
    if math.isinf(saving):  # it diverged
        return "far"
    return f"{saving:.2g}" if saving > 2 * gap.error and not arm.metric.is_count else None


def _what_it_would_take(found: Difference) -> str:
    if found.seeds_needed:
        return f"A gap of the size seen would take about {found.seeds_needed} seeds."
    if found.tuning_error:
        return "More seeds will not decide this. Add LRs to study.lrs."
    return f"A gap of the size seen would take over {MOST_SEEDS:,} seeds."


def digits(means: Iterable[float | None], intervals: Iterable[tuple[float | None, float | None]]) -> str:
    """A format spec: four decimals, or more if an interval needs them. Tiny and huge results get an exponent."""
    largest = max((abs(mean) for mean in means if mean), default=1.0)
    if not 0.01 <= largest < 1e9:
        return ".4e"
    widths = [high - low for low, high in intervals if low is not None and high is not None]
    narrowest = min((width for width in widths if 1e-12 * largest < width < 1), default=1.0)
    return f".{max(4, math.ceil(-math.log10(narrowest)) + 1)}f"
