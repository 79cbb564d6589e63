"""The answer of the `compare` command, on results that were read from files."""

from collections.abc import Iterator

from mini_transformer.analysis.compare import compare_by_seed
from mini_transformer.analysis.reasons import Arm, withhold
from mini_transformer.analysis.summary import ResultRow, result_row
from mini_transformer.analysis.verdicts import Difference, Losses
from mini_transformer.console import say, show_table, warn
from mini_transformer.errors import InputError, Note
from mini_transformer.reading.results import RunValues, as_name
from mini_transformer.report.tables import grid, verdict_columns


def judge_results(
    results: RunValues, baseline: str | None, margin: float | None, paired: bool, higher_is_better: bool
) -> tuple[list[ResultRow], list[str]]:
    """Returns the rows of results.csv, and the cautions."""
    table = results.by_arm
    if len(table) < 2:
        raise InputError(f"A comparison needs two arms or more, and these results have {len(table)}.")
    baseline = as_name(baseline) or next(iter(table))
    found = compare_by_seed(table, baseline, margin, paired, higher_is_better)
    arms = {name: Arm(name, baseline) for name in table}
    for name, log in results.short_logs.items():
        advice = (
            "Finish it, or if runs are meant to differ in length, give a pattern that matches only the final result."
        )
        arms[name].faults = [Note("short_log", f"{log} ends well before the other logs, so that run is lost.", advice)]
    for name, gap in found.items():
        withhold(gap, arms[name], arms[baseline], table)
    rows = [result_row(name, runs, runs, found.get(name, Difference("baseline"))) for name, runs in table.items()]
    return rows, [*results.cautions, *_cautions(table, baseline, paired)]


def _cautions(table: dict[str, Losses], baseline: str, paired: bool) -> Iterator[str]:
    for name, runs in table.items():
        if lost := list(runs.values()).count(None):
            yield f"{name}: {lost} of {len(runs)} runs have no result, and count against it."
        if len(runs) == 1:
            yield f"{name} has only one run. If that row is a total, remove it."
        if paired and (alone := runs.keys() ^ table[baseline].keys()):
            yield f"Seeds that only one of {name} and {baseline} has are left out: {len(alone)}."


def show_comparison(rows: list[ResultRow], cautions: list[str], paired: bool, higher_is_better: bool) -> None:
    columns = {
        "Variant": lambda row: row["variant"],
        "Runs": lambda row: str(row["n"]),
        **verdict_columns("Mean", rows),
    }
    show_table(*grid(columns, rows))
    say(f"{'Paired by seed' if paired else 'Unpaired'}. {'Higher' if higher_is_better else 'Lower'} is better.")
    for row in rows:
        if row["reason"]:
            say(f"No verdict on {row['variant']}. {row['reason']}")
    for caution in cautions:
        warn(caution)
