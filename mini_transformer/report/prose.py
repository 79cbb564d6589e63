"""The report's answer, in sentences."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from decimal import ROUND_CEILING, Context
from operator import attrgetter

from mini_transformer.console import amount
from mini_transformer.report.arms import StoredArm
from mini_transformer.report.derived import Ladder, Pair, compared_pairs
from mini_transformer.report.judged import JudgedStudy
from mini_transformer.report.load import Comparison
from mini_transformer.stats.tuning import nearest_lr
from mini_transformer.stats.verdicts import DECIDED, MOST_SEEDS, NO_VERDICT, Difference
from mini_transformer.study.arms import built_in_checks

FEW_ARMS = 4
PHRASES = {
    "better": "Better than",
    "worse": "Worse than",
    "equivalent": "Equivalent to",
    "inconclusive": "Not shown to differ from",
    NO_VERDICT: "No verdict against",
}
CHECKS = {
    "adamw": "AdamW",
    "longer": "4 times the steps",
    "wider": "twice the width",
    "deeper": "twice the layers",
    "random_start": "a random start",
    "half_lr": "half the LR",
}


def headline(study: Comparison) -> str:
    if study.is_ranking:
        return " ".join([*_lowest(study), ranking_caveat(study)])
    if study.reasons and all(arm.difference.verdict in (NO_VERDICT, "baseline") for arm in study.arms):
        reason = next(iter(study.reasons))
        answer = str(reason) if reason.code == "too_short" else f"No verdict: {reason}"
    elif study.ladder:
        return ladder_headline(study.ladder)  # which says the size itself
    else:
        answer = " ".join(_verdicts(study)) or f"No verdict: that takes an arm beside {study.baseline.label}."
        answer = answer if study.record.metric.is_loss else f"On {study.metric_name}: {answer}"
    return f"{answer} That is at {_size(_baselines(study))}." if study.is_ours else answer


def title(study: Comparison) -> str:
    """What the table of verdicts is about."""
    name = study.metric_name.capitalize() if study.record.metric.is_loss else f"The score {study.metric_name}"
    return f"{name} against {study.baseline.label}" + (f", at {_size(_baselines(study))}" if study.is_ours else "")


def _baselines(study: JudgedStudy) -> list[StoredArm]:
    return [arm for arm in study.featured if arm.name == arm.baseline]


def _size(arms: list[StoredArm]) -> str:
    return f"{_span(arm.params['total'] for arm in arms)} parameters and {_span(arm.tokens for arm in arms)} tokens"


def _span(counts: Iterable[int]) -> str:
    ordered = sorted(counts)
    return " to ".join(dict.fromkeys([amount(ordered[0]), amount(ordered[-1])]))


def ranking_title(study: Comparison) -> str:
    apart = f", within each of {len(study.baselines)} sets of held-out tokens" if len(study.baselines) > 1 else ""
    return f"Ranked by {study.loss_name} after {_span(arm.tokens for arm in study.arms)} tokens{apart}"


def _lowest(study: Comparison) -> Iterator[str]:
    for cell in study.baselines:
        best = next(arm for arm in study.best_first if arm.cell == cell)
        if loss := study.final_loss(best)[0]:
            yield f"{best.name} has the lowest validation loss, {loss:.4f}, at {_size([best])}."


def ranking_caveat(study: Comparison) -> str:
    if len(study.arms) == len(study.baselines):
        return "This is no verdict, which takes two settings that are evaluated on the same tokens."
    return "This is no verdict: on one seed, luck or the learning rate can change the order."


def _verdicts(study: Comparison) -> Iterator[str]:
    if len(study.baselines) == 1:
        yield from _by_verdict(study)
    elif study.baseline.cell == study.main_cell:  # its checks are among the findings
        for main, *_ in compared_pairs(study).values():
            yield f"{main.variant} {_stands(main.gap.verdict)} {main.against}."
    else:
        yield from (_across(arms, study) for label, arms in study.by_label.items() if label != study.baseline.label)


def _by_verdict(study: Comparison) -> Iterator[str]:
    """Lists the arms by their verdict against the baseline, and then against the others if there are few."""
    opponents = list(dict.fromkeys(against for _, against in study.gaps))
    for against in opponents if len(study.arms) <= FEW_ARMS else opponents[:1]:
        for verdict, phrase in PHRASES.items():
            if names := [arm for (arm, other), gap in study.gaps.items() if (other, gap.verdict) == (against, verdict)]:
                yield f"{phrase} {against}: {', '.join(names)}."


def _stands(verdict: str, still: bool = False) -> str:
    if verdict == NO_VERDICT:
        return "has no verdict against"
    return f"is {'still ' * still}{'inconclusive against' if verdict == 'inconclusive' else PHRASES[verdict].lower()}"


def _checked(study: Comparison, main: Pair, checks: list[Pair]) -> Iterator[str]:
    """Gives each check's verdict with its gap, and says where the gap is of another size."""
    spec = "+" + digits([main.gap.mean], [(main.gap.low, main.gap.high)])
    by_verdict: dict[str, list[str]] = defaultdict(list, {main.gap.verdict: []})
    for check in checks:
        gap = "" if check.gap.diff is None else f" ({check.gap.diff:{spec}})"
        by_verdict[check.gap.verdict].append(_check_name(study, check.cell) + gap)
    subject = main.variant
    for verdict, names in by_verdict.items():
        if names:
            yield f"{subject} {_stands(verdict, verdict == main.gap.verdict)} {main.against} with {_listed(names)}."
            subject = "It"
    if main.gap.diff is not None and checks:
        differing = [_check_name(study, check.cell) for check in checks if check.differs_from_main]
        change = f"it changes with {_listed(differing)}" if differing else "no check is shown to change it"
        yield f"The main gap is {main.gap.diff:{spec}}, and {change}."


def _check_name(study: JudgedStudy, cell: str) -> str:
    """A check of the user's own may have the name of a built-in one."""
    settings, config = built_in_checks(study.baseline.config).get(cell), study.baselines[cell].config
    is_built_in = settings is not None and all(attrgetter(key)(config) == value for key, value in settings.items())
    return CHECKS[cell] if is_built_in and (settings or study.record.half_lr) else f"the check {cell}"


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def table_notes(study: Comparison) -> list[str]:
    """The fact of each reason and caution. Their advice is for the author, and not for the paper."""
    reasons = [f"No verdict on {', '.join(arms)}. {reason.fact}" for reason, arms in study.reasons.items()]
    return [ranking_caveat(study)] * study.is_ranking + reasons + [note.fact for note in study.notes]


def withheld(study: JudgedStudy) -> list[str]:
    """Each reason once, with the arms that it leaves without a verdict."""
    return [f"No verdict on {', '.join(names)}. {reason}" for reason, names in study.reasons.items()]


def over_all_cells(study: Comparison) -> list[str]:
    """A sentence on the verdicts that stand at 5% with all the cells as one family. It is empty with one cell."""
    decided = [arm for arm in study.arms if arm.difference.holds_over_cells is not None]
    if not decided:
        return []
    cells = f"all {len(study.baselines)} {'rungs' if study.record.ladder else 'cells'}"
    holding = [arm.name for arm in decided if arm.difference.holds_over_cells]
    if not holding:
        return [f"None of these verdicts holds at 5% over {cells} together."]
    if len(holding) == len(decided):
        return [f"Every verdict also holds at 5% over {cells} together."]
    return [f"Only the verdicts on these hold at 5% over {cells} together: {'; '.join(holding)}."]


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


def ladder_headline(ladder: Ladder) -> str:
    base = ladder.study.baseline.label
    if not ladder.in_flops.falls:
        return f"No multiplier can be given: the loss of {base} does not fall clearly from each rung to the next."
    return " ".join(_worth(label, ladder) for label in ladder.rungs if label != base)


def _worth(label: str, ladder: Ladder) -> str:
    top, trend = ladder.rungs[label][-1], ladder.trends[label]
    if top.multiplier_low is None:
        return f"{label} has no verdict at the largest size."
    size = _size([base for base in ladder.bases if base.config.model.d_model == top.d_model])
    factor = times(top.multiplier, top.multiplier_low, top.multiplier_high)
    worth = factor.replace(" (", " the compute (") if top.multiplier else f"{factor} times the compute"
    if trend is None or trend[0] == "unclear":
        return f"{label} is worth {worth} at {size}, and its trend with size is unclear."
    gains = any((rung.multiplier_low or 0) > 1 for rung in ladder.rungs[label])
    return f"{label} is worth {worth} at {size}, and its {'lead' if gains else 'multiplier'} {trend[0]} with size."


def ladder_findings(ladder: Ladder) -> Iterator[str]:
    base = ladder.study.baseline.label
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
    """What the table does not show: how each pair did in the checks, and remarks on the arms, best first."""
    if study.is_ranking:
        return []
    pairs = compared_pairs(study).values()
    found = [" ".join(_checked(study, main, checks)) for main, *checks in pairs if main.cell == study.main_cell]
    arms = [arm for arm in study.best_first if arm.difference.verdict != NO_VERDICT]
    for arm in arms:
        if remarks := [*_about_gap(arm, study), *_about_gain(arm, study)]:
            found.append(f"{arm.name}: {' '.join(remarks)}")
    if within := [arm.name for arm in arms if arm.difference.verdict == "equivalent"]:
        found.append(f"For {_listed(within)}, the whole interval is within the margin of {study.record.margin:g}.")
    return [*filter(None, found), *withheld(study)]


def _about_gap(arm: StoredArm, study: Comparison) -> Iterator[str]:
    found = arm.difference
    if found.low is None or found.high is None:
        return
    if not found.error:
        yield "The difference is the same on every seed."
    elif math.isinf(found.high - found.low):
        yield "The difference leaves out seeds that one arm did not finish."
    elif found.verdict == "equivalent" and not found.low <= 0 <= found.high:
        yield f"It is shown to be {'lower' if found.high < 0 else 'higher'}, though by less than the margin."
    elif found.verdict == "inconclusive":
        benefit, harm = (_rounded_up(bound) for bound in (-found.low, found.high))
        if study.record.metric.higher_is_better:
            benefit, harm = harm, benefit
        yield f"Any benefit is under {benefit:g}, and any cost under {harm:g}. {_what_it_would_take(found)}"
    if found.first:
        first = format(abs(found.first.diff or 0), digits([found.mean], [(found.low, found.high)]))
        yield f"It had first won by {first}. The fresh seeds are free of a winner's luck."


def _about_gain(arm: StoredArm, study: Comparison) -> Iterator[str]:
    """Says what the run nearest to the chosen gain saved, if that is over twice the standard error of a gap."""
    if not (losses := arm.gain_search.losses):
        return
    errors = [gap.error for pair, gap in study.gaps.items() if arm.name in pair and gap.error]
    chosen = arm.config.ffn.gain
    saving = losses[1] - losses[nearest_lr(losses, chosen)]  # a curve of gains is read as one of LRs is
    if math.isinf(saving):
        yield f"It is judged at gain {chosen:g}. At gain 1 it diverged in tuning."
    elif errors and saving > 2 * min(errors) and not arm.metric.is_count:
        yield f"It is judged at gain {chosen:g}. Gain 1 cost it {saving:.2g} in tuning."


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
