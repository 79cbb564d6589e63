"""Results that another trainer has left: a table with a row for each run, or a log file for each."""

import glob
import math
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from mini_transformer.errors import InputError, unknown
from mini_transformer.reading.pattern import NUMBER, Found, compile_pattern, last_number
from mini_transformer.reading.table import Table
from mini_transformer.reading.text import UTF8, decode

BLANK = ("", "na", "n/a", "#n/a", "null", "none", "-")
WHOLE_LOG = 0.9  # a log is short if it has under this share of the longest one's matches


@dataclass
class RunValues:
    by_arm: dict[str, dict[int, float | None]] = field(default_factory=dict)  # by seed, or else by position
    cautions: list[str] = field(default_factory=list)
    short_logs: dict[str, str] = field(default_factory=dict)  # by arm, one that ends well before the others


def _plain(name: str) -> str:
    return " ".join(name.split()).casefold()


def read_table(path: Path, by: str, value: str, seed: str | None) -> RunValues:
    table = Table(path, UTF8, lambda header: _plain(value) in map(_plain, header))
    if not table.header_line:
        raise InputError(f"{path} is empty.")
    wanted = [_column(table, name) for name in (by, value, seed) if name is not None]
    results, seed_numbers = RunValues(), dict[object, int]()
    for line, cells in table.rows(quotes_always_join=True, short_rows=True):
        if not any(map(str.strip, cells)) or list(map(_plain, cells)) == list(map(_plain, table.header)):
            continue
        where = f"{path}, line {line}"
        arm, number, *label = (" ".join(cells[column].split()) for column in wanted)
        if not arm or label == [""]:
            raise InputError(f"{where} has no {by if not arm else seed}. Fill it in, or remove the row.")
        if alike := [other for other in results.by_arm if other != arm and _plain(other) == _plain(arm)]:
            raise InputError(f"{where} has '{arm}', and an earlier one '{alike[0]}'. Spell them alike, or apart.")
        runs = results.by_arm.setdefault(arm, {})
        key = seed_numbers.setdefault(_seed(label[0]), len(seed_numbers)) if label else len(runs)
        if key in runs:
            raise InputError(f"{where} gives '{arm}' the seed {label[0]} again. Keep one row for each arm and seed.")
        runs[key] = _number(number, table.delimiter, where)
    if seed is None and (seeds := [name for name in table.header if re.fullmatch(r"(.*[ ._/])?seed", _plain(name))]):
        results.cautions.append(f"The runs were not paired. To pair them, add --seed-column '{seeds[0].strip()}'.")
    return results


def _column(table: Table, name: str) -> int:
    found = [i for i, title in enumerate(table.header) if _plain(title) == _plain(name)]
    if not found:
        raise unknown(f"column of {table.path}:", name, map(str.strip, table.header))
    if len(found) > 1:
        raise InputError(f"{table.path} has {len(found)} columns called '{name}'. Rename all but one.")
    return found[0]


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


def read_logs(arms: list[str], pattern_text: str) -> RunValues:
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
            output = "".join(decode(path, UTF8))
            try:
                logs.append((name, path, last_number(pattern, output)))
            except ValueError as error:
                logs.append((name, path, Found(math.nan, 0)))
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
