"""Results that another trainer has left: a table with a row for each run, or a log file for each."""

import glob
import math
import os
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from mini_transformer.errors import InputError, unknown
from mini_transformer.reading.pattern import NUMBER, Found, compile_pattern, last_number
from mini_transformer.reading.rows import RowReader
from mini_transformer.reading.table import column_key, find_column
from mini_transformer.reading.text import Encoding, decode

BLANK = ("", "na", "n/a", "#n/a", "null", "none", "-")
SUMMARY = re.compile(
    r"(?i)(.* )?(sub|grand )?(total|sum|mean|average|avg|median|overall|all|sd|std|stdev)s?( .*|:|\.)?"
)
Records = list[tuple[int, dict[str, str]]]  # each with its line
WHOLE_LOG = 0.9  # a log is short if it has under this share of the longest one's matches


@dataclass
class RunValues:
    by_arm: dict[str, dict[int, float | None]] = field(default_factory=dict)  # by seed, or else by position
    cautions: list[str] = field(default_factory=list)
    short_logs: dict[str, str] = field(default_factory=dict)  # by arm, one that ends well before the others


class _Run(NamedTuple):
    where: str
    arm: str
    value: str
    seed: str | None  # None: the table has no column of seeds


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
    """With single spaces, and in one Unicode form."""
    return "" if cell is None else unicodedata.normalize("NFC", " ".join(str(cell).split()))


def _column(names: list[str], wanted: str, path: Path) -> str:
    if (found := find_column(names, wanted, path)) is None:
        raise unknown(f"column of {path}:", wanted, map(str.strip, names))
    return found


def _seed(label: str) -> object:
    return int(label.partition(".")[0]) if re.fullmatch(r"\d+(\.0*)?", label) else label


def _number(cell: str, delimiter: str, where: str) -> float | None:
    """None for a run without a result. A percentage is a fraction, as it is in the spreadsheet that showed it."""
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
    logs: list[tuple[str, Path, Found]] = []
    for name, equals, files in (arm.partition("=") for arm in arms):
        if not (name and equals):
            raise InputError(f"With --pattern, give each arm as NAME='GLOB', in quotes. '{name}' is not.")
        for path in _files(files):
            if path.resolve() in owners:
                raise InputError(f"{path} is given twice, for '{owners[path.resolve()]}' and for '{name}'.")
            owners[path.resolve()] = name
            output = "".join(decode(path, encoding))
            try:
                logs.append((as_name(name), path, last_number(pattern, output)))
            except ValueError as error:
                logs.append((as_name(name), path, Found(math.nan, 0)))
                results.cautions.append(f"In {path}, {error}.")
    if not (most := max(found.matches for _, _, found in logs)):
        raise InputError(f"No file has a result. {results.cautions[0]} Check --pattern.")
    for name, path, (value, matches) in logs:
        if math.isfinite(value) and matches < WHOLE_LOG * most:  # a run that diverged may well stop early
            results.short_logs[name], value = str(path), math.nan
        runs = results.by_arm.setdefault(name, {})
        runs[len(runs)] = value if math.isfinite(value) else None
    return results


def _files(pattern: str) -> list[Path]:
    pattern = os.path.expanduser(pattern)
    names = [pattern] if os.path.isfile(pattern) else sorted(glob.glob(pattern, recursive=True))
    if not (paths := [path for path in map(Path, names) if path.is_file()]):
        raise InputError(f"No file matches '{pattern}'. Check the path.")
    return paths
