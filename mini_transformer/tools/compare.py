"""`compare` judges results that another trainer has left: a table with a row for each run, or a log file for each."""

import glob
import math
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from mini_transformer.console import say, warn
from mini_transformer.data.rows import BLANK, RowReader, column_key, find_column
from mini_transformer.data.text import Encoding, decode, require_small_log
from mini_transformer.errors import InputError, Note, unknown
from mini_transformer.report.answer import show_gaps
from mini_transformer.report.arms import ResultRow, rank_by_gap, result_row
from mini_transformer.report.tables import grid, verdict_columns
from mini_transformer.stats.arm import Arm
from mini_transformer.stats.compare import compare_by_seed
from mini_transformer.stats.verdicts import Difference, Losses
from mini_transformer.stats.withheld import withhold
from mini_transformer.study.output import COLOUR, NUMBER, Found, compile_pattern, last_number

SUMMARY = re.compile(
    r"(?i)(.* )?(sub|grand )?(total|sum|mean|average|avg|median|overall|all|sd|std|stdev)s?( .*|:|\.)?"
)
Records = list[tuple[int, dict[str, str]]]  # each with its line
TRACEBACK = "Traceback (most recent call last)"
OTHER_LENGTHS = "If runs are meant to differ in length, give a pattern that matches only the final result."
WITH_A_STEP = r"as in 'step (?P<step>\d+) .*loss (\S+)'"


@dataclass
class RunValues:
    by_arm: dict[str, dict[int, float | None]] = field(default_factory=dict)  # by seed, or else by position
    cautions: list[str] = field(default_factory=list)
    short_logs: dict[str, str] = field(default_factory=dict)  # by arm, how one of its logs ends too early


class _Run(NamedTuple):
    where: str
    arm: str
    value: str
    seed: str | None  # None: the table has no column of seeds


class _Log(NamedTuple):
    arm: str
    path: Path
    found: Found
    crashed: bool  # after its last result


def read_table(path: Path, encoding: Encoding, by: list[str], value: str, seed: str | None) -> RunValues:
    names, records, delimiter = _records(path, encoding, [*by, value, *filter(None, [seed])])
    arm_columns, value_column = [_column(names, name, path) for name in by], _column(names, value, path)
    unused_seeds = (name for name in names if column_key(name).split()[-1:] == ["seed"] and name not in arm_columns)
    seed_column = _column(names, seed, path) if seed else next(unused_seeds, None)
    results, rows = RunValues(), []
    for line, record in records:
        where, parts = f"{path}, line {line}", [record.get(name, "") for name in arm_columns]
        if not all(parts) and any(map(SUMMARY.fullmatch, record.values())):
            results.cautions.append(f"{where} sums up other rows, and is left out.")
        elif not all(parts):
            raise InputError(f"{where} has no {by[parts.index('')]}. Fill it in, or remove the row.")
        else:
            label = record.get(seed_column, "") if seed_column else None
            rows.append(_Run(where, " ".join(parts), record.get(value_column, ""), label))

    counts, seed_numbers = Counter(row.arm for row in rows), dict[object, int]()
    spellings = dict[str, str]()
    for where, arm, cell, label in rows:
        if SUMMARY.fullmatch(label or "") or (SUMMARY.fullmatch(arm) and (counts[arm] == 1 or label == "")):
            results.cautions.append(f"{where} sums up other rows, and is left out.")
            continue
        if (earlier := spellings.setdefault(unicodedata.normalize("NFKC", arm).casefold(), arm)) != arm:
            raise InputError(f"{where} has '{arm}', and an earlier one '{earlier}'. Spell them alike, or apart.")
        if seed and not label:
            raise InputError(f"{where} has no {seed}. Fill it in, or remove the row.")
        runs = results.by_arm.setdefault(arm, {})
        key = seed_numbers.setdefault(_seed(label), len(seed_numbers)) if seed and label else len(runs)
        if key in runs:
            raise InputError(f"{where} gives '{arm}' the seed {label} again. Keep one row for each arm and seed.")
        runs[key] = _number(cell, delimiter, where)
    if seed_column and not seed:
        results.cautions.append(f"The runs were not paired. To pair them, add --seed-column '{seed_column.strip()}'.")
    return results


def _records(path: Path, encoding: Encoding, wanted: list[str]) -> tuple[list[str], Records, str]:
    """Returns the names of the columns, the rows that are not empty, and the delimiter."""
    keys = set(map(column_key, wanted))

    def has_all(names: list[str]) -> bool:
        return keys <= set(map(column_key, names))

    reader = RowReader(path, encoding, has_all, lambda names: bool(keys & set(map(column_key, names))), short_rows=True)
    rows = [(line, {name: as_name(cell) for name, cell in row.items()}) for line, row in reader.flat_rows()]
    if not (names := list(dict.fromkeys(name for _, row in rows for name in row)) or reader.header):
        raise InputError(f"{path} is empty.")
    return names, [(line, row) for line, row in rows if any(row.values())], reader.delimiter


def as_name(cell: object) -> str:
    """Normalises a cell to single spaces and one Unicode form."""
    return "" if cell is None else unicodedata.normalize("NFC", " ".join(str(cell).split()))


def _column(names: list[str], wanted: str, path: Path) -> str:
    if (found := find_column(names, wanted, path)) is None:
        raise unknown(f"column of {path}:", wanted, map(str.strip, names))
    return found


def _seed(label: str) -> object:
    return int(label.partition(".")[0]) if re.fullmatch(r"\d+(\.0*)?", label) else label


def _number(cell: str, delimiter: str, where: str) -> float | None:
    """Reads a result, or None if there is none. A percentage becomes a fraction, as it is in a spreadsheet."""
    if cell.casefold() in BLANK:
        return None
    text = cell.replace("\N{MINUS SIGN}", "-").removesuffix("%").strip()
    may_be_thousands = re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text) and delimiter != ";"
    if may_be_thousands:
        raise InputError(
            f"{where}: the comma in '{cell}' may mark decimals or thousands. Save it with a point, or none."
        )
    if not NUMBER.fullmatch(text := text.replace(",", ".")):
        raise InputError(f"{where}: '{cell[:40]}' is not a number. Leave the cell empty if the run has no result.")
    number = float(text) / 100 if cell.endswith("%") else float(text)
    return number if math.isfinite(number) else None


def read_logs(arms: list[str], pattern_text: str, encoding: Encoding) -> RunValues:
    """Each of `arms` is NAME=GLOB."""
    pattern, results = compile_pattern(pattern_text, "--pattern"), RunValues()
    owners: dict[Path, str] = {}
    logs: list[_Log] = []
    for name, equals, files in (arm.partition("=") for arm in arms):
        if not (name and equals):
            raise InputError(f"With --pattern, give each arm as NAME='GLOB', in quotes. '{name}' is not.")
        for path in _files(files):
            if path.resolve() in owners:
                raise InputError(f"{path} is given twice, for '{owners[path.resolve()]}' and for '{name}'.")
            owners[path.resolve()] = name
            require_small_log(path)
            output = "".join(decode(path, encoding))
            try:
                found = last_number(pattern, output)
            except ValueError as error:
                found = Found(math.nan, 0)
                results.cautions.append(f"In {path}, {error}.")
            _, traceback, after = output.rpartition(TRACEBACK)
            logs.append(_Log(as_name(name), path, found, bool(traceback) and not pattern.search(COLOUR.sub("", after))))
    if not any(log.found.matches for log in logs):
        raise InputError(f"No file has a result. {results.cautions[0]} Check --pattern.")

    finite = [log for log in logs if math.isfinite(log.found.value)]  # a run that diverged may well stop early
    short = _short_by_step(finite) if "step" in pattern.groupindex else _short_without_steps(finite)
    for log in logs:
        if log in short:
            results.short_logs[log.arm] = f"{log.path} {short[log]}"
        elif log.crashed:
            results.cautions.append(f"{log.path} ends in a traceback.")
        runs = results.by_arm.setdefault(log.arm, {})
        runs[len(runs)] = log.found.value if math.isfinite(log.found.value) and log not in short else None
    return results


def _short_by_step(logs: list[_Log]) -> dict[_Log, str]:
    """Says how each short log ends. One step makes no difference to a long run, since trainers count from 0 or 1."""
    steps = {}
    for log in logs:
        if not NUMBER.fullmatch(text := re.sub(r"[,_\s]", "", log.found.step or "")):
            raise InputError(f"In {log.path}, the last step, '{text[:40]}', is not a number. Check --pattern.")
        steps[log] = float(text)
    last = max(steps.values(), default=0)
    least = last - 1 if last >= 100 else last
    return {log: f"ends at step {step:,.10g} of {last:,.10g}" for log, step in steps.items() if step < least}


def _short_without_steps(logs: list[_Log]) -> dict[_Log, str]:
    by_count = {log.found.matches: log.path for log in logs}
    if len(by_count) > 1:
        fewest, most = min(by_count), max(by_count)
        raise InputError(
            f"{by_count[most]} has {most:,} matches, and {by_count[fewest]} has {fewest:,}. That "
            f"run may have been cut short, or evaluated less often. To tell, add the step to --pattern, {WITH_A_STEP}. "
            + OTHER_LENGTHS
        )
    return {log: "ends in a traceback" for log in logs if log.crashed}


def _files(pattern: str) -> list[Path]:
    pattern = os.path.expanduser(pattern)
    names = [pattern] if os.path.isfile(pattern) else sorted(glob.glob(pattern, recursive=True))
    if not (paths := [path for path in map(Path, names) if path.is_file()]):
        raise InputError(f"No file matches '{pattern}'. Check the path.")
    return paths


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
    for name, how in results.short_logs.items():
        arms[name].faults = [Note("short_log", f"{how}, so that run is lost.", f"Finish it. {OTHER_LENGTHS}")]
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
    rows = sorted(rows, key=lambda row: rank_by_gap(row, higher_is_better))
    show_gaps(grid(columns, rows), rows)
    say(f"{'Paired by seed' if paired else 'Unpaired'}. {'Higher' if higher_is_better else 'Lower'} is better.")
    for row in rows:
        if row["reason"]:
            say(f"No verdict on {row['variant']}. {row['reason']}")
    for caution in cautions:
        warn(caution)
