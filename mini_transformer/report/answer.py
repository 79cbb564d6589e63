"""The answer as the terminal shows it: each verdict once, best first, in the columns that there is room for."""

import math
from collections.abc import Sequence

from mini_transformer.console import say, say_command, show_table, warn
from mini_transformer.report import prose, tables
from mini_transformer.report.arms import ResultRow
from mini_transformer.report.derived import compared_pairs, score_rows
from mini_transformer.report.load import Comparison
from mini_transformer.report.tables import SAME_SEEDS, Grid

ANSWER = ("Variant", "Difference", "95% interval", "Verdict")
MOST_WANTED = ("Seeds", "Runs", "Differs by")  # of the other columns, after the plot
PLOT_WIDTH = 17  # characters


def show_answer(study: Comparison) -> None:
    say("")
    if study.record.swept:
        say(f"{prose.ranking_title(study)}:", "bold")
        show_table(*tables.ranking_table(study))
    if study.is_ranking:
        say(prose.ranking_caveat(study))
    else:
        _show_verdicts(study)
    for caution in study.cautions:
        warn(caution)
    if study.record.as_study:
        say_command("A study tunes each one, and repeats it on fresh seeds", ["study", *study.record.as_study])


def _show_verdicts(study: Comparison) -> None:
    arms = study.best_first
    header, cells = tables.main_table(study, arms)
    if study.record.checks:  # the arms are all in the main cell, so their names need not say that
        cells = [[arm.label, *row[1:]] for arm, row in zip(arms, cells)]
    say(f"{prose.title(study)}:", "bold")
    show_gaps((header, cells), [arm.row for arm in arms])
    featured_cells = {arm.cell for arm in arms}
    pairs = [pair for found in compared_pairs(study).values() for pair in found if pair.cell in featured_cells]
    if others := [pair for pair in pairs if pair.against != study.baseline.label]:
        say("The other pairs:", "bold")
        show_table(*_without(tables.pair_table(study, others), *["Cell"] * study.record.checks), optional=("Seeds",))
    if secondary := [row for row in score_rows(study) if row.score != study.record.metric.name]:
        say("The other scores, which get no verdict:", "bold")
        show_table(*_without(tables.score_table(study, secondary), "Verdict"), optional=("Mean", SAME_SEEDS))
    if ladder := study.ladder:
        say("What each gap is worth in compute:", "bold")
        show_table(*_without(tables.ladder_table(ladder), *ANSWER[1:]), optional=("In time", "FLOPs"))
        sentences = [prose.ladder_headline(ladder), *prose.ladder_findings(ladder), *prose.withheld(study)]
    else:
        sentences = prose.findings(study)
    for sentence in [*sentences, *prose.over_all_cells(study)]:
        say(sentence)


def _without(table: Grid, *names: str) -> Grid:
    header, *rows = ([cell for name, cell in zip(table[0], row) if name not in names] for row in (table[0], *table[1]))
    return header, rows


def show_gaps(table: Grid, rows: Sequence[ResultRow]) -> None:
    """Shows a table of verdicts, with a plot of the intervals. `rows` are the results that it was made from."""
    header, cells = table
    axis, *bars = plot_intervals([(row["low"], row["diff"], row["high"]) for row in rows])
    others = [name for name in header if name not in (*ANSWER, *MOST_WANTED)]
    others.sort(key=lambda name: not name.endswith("(sd)") and name != SAME_SEEDS)
    at = header.index("Verdict")
    header, *cells = ([*row[:at], bar, *row[at:]] for row, bar in zip([header, *cells], [axis, *bars]))
    show_table(header, cells, optional=[axis, *MOST_WANTED, *others])


def plot_intervals(intervals: Sequence[tuple[float | None, float | None, float | None]]) -> list[str]:
    """Returns an axis, and a bar for each (low, middle, high). A bar covers the zero line only if its interval does."""
    finite = [end for interval in intervals for end in interval if end is not None and math.isfinite(end)]
    least, most = min([0, *finite]), max([0, *finite])
    if least == most:
        return [""] * (len(intervals) + 1)
    unit = (most - least) / (PLOT_WIDTH - 3)  # which leaves room to round both ends outwards
    zero = max(math.ceil(-least / unit), 1)

    def column(value: float) -> int:
        distance = math.ceil(min(abs(value) / unit, PLOT_WIDTH))
        return min(max(zero + (distance if value > 0 else -distance), 0), PLOT_WIDTH - 1)

    lines = [("0".rjust(zero + 1)).ljust(PLOT_WIDTH)]
    for low, middle, high in intervals:
        marks = {zero: "|"}
        if low is not None and middle is not None and high is not None:
            marks |= {at: "+" if at == zero else "-" for at in range(column(low), column(high) + 1)}
            marks[column(middle)] = "o"
        lines.append("".join(marks.get(at, " ") for at in range(PLOT_WIDTH)))
    return lines
