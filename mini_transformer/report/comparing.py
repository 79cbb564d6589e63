"""The answer of the `compare` command, on results that were read from files."""

from collections.abc import Iterator
from dataclasses import dataclass

from mini_transformer.analysis.compare import compare_by_seed
from mini_transformer.analysis.reasons import Evidence, withhold
from mini_transformer.analysis.summary import Summary, summarise
from mini_transformer.analysis.verdicts import Difference
from mini_transformer.console import say, show_table, warn
from mini_transformer.errors import InputError
from mini_transformer.reading.results import RunValues, as_name
from mini_transformer.report.tables import verdict_columns


@dataclass
class Question:
    baseline: str | None
    margin: float | None
    paired: bool
    higher_is_better: bool


def judge_results(results: RunValues, question: Question) -> tuple[list[Summary], list[str]]:
    """The rows of results.csv, and the cautions."""
    table = results.by_arm
    if len(table) < 2:
        raise InputError(f"A comparison needs two arms or more, and these results have {len(table)}.")
    baseline = as_name(question.baseline) or next(iter(table))
    found = compare_by_seed(table, baseline, question.margin, question.paired, question.higher_is_better)
    evidence = {name: Evidence(name, runs, short_log=results.short_logs.get(name)) for name, runs in table.items()}
    found = withhold(found, evidence, baseline)
    rows = [summarise(name, runs, runs, found.get(name, Difference("baseline"))) for name, runs in table.items()]
    return rows, [*results.cautions, *_cautions(results, rows, baseline, question)]


def _cautions(results: RunValues, rows: list[Summary], baseline: str, question: Question) -> Iterator[str]:
    for row in rows:
        if row.diverged:
            yield f"{row.variant}: {row.diverged} of {row.n + row.diverged} runs have no result, and count against it."
        if row.n + row.diverged == 1:
            yield f"{row.variant} has only one run. If that row is a total, remove it."
        if question.paired and (alone := results.by_arm[row.variant].keys() ^ results.by_arm[baseline].keys()):
            yield f"Seeds that only one of {row.variant} and {baseline} has are left out: {len(alone)}."


def show_comparison(rows: list[Summary], cautions: list[str], question: Question) -> None:
    columns = {"Variant": lambda row: row.variant, "Runs": lambda row: str(row.n), **verdict_columns("Mean", rows)}
    show_table(list(columns), [[cell(row) for cell in columns.values()] for row in rows])
    pairing = "Paired by seed" if question.paired else "Unpaired"
    say(f"{pairing}. {'Higher' if question.higher_is_better else 'Lower'} is better.")
    for row in rows:
        if row.reason:
            say(f"No verdict on {row.variant}. {row.reason}")
    for caution in cautions:
        warn(caution)
