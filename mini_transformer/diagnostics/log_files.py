"""Any trainer's log as records: a CSV, JSON, JSON Lines, or what it printed."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from mini_transformer.diagnostics.names import HELD_OUT, LEADING_NUMBER, is_loss, step_rank, words
from mini_transformer.errors import InputError
from mini_transformer.reading.json_stream import flat, json_rows
from mini_transformer.reading.pattern import COLOUR, compile_regex
from mini_transformer.reading.table import Table, column_key
from mini_transformer.reading.text import Encoding, decode, suffix

Record = dict[str, Any]
NUMBER = r"[-+]?(?:\d{1,3}(?:,\d{3})+(?![\d.])|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan\b|inf\b)"
# A name of one or two words, then `name value`, `name=value` or `name: value`, with or without quotes.
PAIR = re.compile(
    rf"""(?:\b([a-z]+) )?\b([a-z_][\w/.-]{{0,80}})['"]?(?:\s*[:=]\s*|\s+)['"\[(]?\s*(?:tensor\()?({NUMBER})""",
    re.IGNORECASE,
)
GROUPS = ("step", "loss", "val_loss", "lr")  # of --pattern
USUAL_COLUMNS = ("loss", "step", "value")
LOG_LEVELS = ("debug", "info", "warning", "error")


def compile_log_pattern(text: str) -> re.Pattern[str]:
    pattern = compile_regex(text, "--pattern")
    if "loss" not in pattern.groupindex or not set(pattern.groupindex) <= set(GROUPS):
        raise InputError(f"--pattern needs a group (?P<loss>...). Its groups may be named {', '.join(GROUPS)}.")
    return pattern


def records_by_pattern(path: Path, encoding: Encoding, pattern: re.Pattern[str]) -> Iterator[tuple[int, Record]]:
    """A record for each line, from the named groups that match in it."""
    has_matched = False
    for number, line in enumerate(decode(path, encoding, by_line=True), 1):
        record: Record = {}
        for match in pattern.finditer(COLOUR.sub("", line[:10_000]).rstrip("\n")):
            record |= {name: text for name, text in match.groupdict().items() if text is not None}
        has_matched |= "loss" in record
        yield number, record
    if not has_matched:
        raise InputError(f"No line of {path} gives a loss with --pattern '{pattern.pattern}'.")


def read_records(path: Path, encoding: Encoding, given: set[str]) -> Iterator[tuple[int, Record]]:
    """(line, record). A line that gives nothing is an empty record. `given` has the names that the user asked for."""
    first = "[" if suffix(path) == ".json" else next(filter(str.strip, decode(path, encoding, by_line=True)), "")
    if first.startswith("[") and "json" in suffix(path):
        return json_rows(path, encoding, json.JSONDecoder(), is_loss)
    start = first[:10_000].casefold()
    has_cells = re.search("[,;\t]", start) and not PAIR.search(start) and start[0] != "{"
    if suffix(path) in (".csv", ".tsv") or (
        has_cells and any(name in column_key(start) for name in (*given, *USUAL_COLUMNS))
    ):
        return _table(path, encoding, given)
    return _lines(path, encoding)


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?[\d.,]+(e[-+]?\d+)?", cell.strip(), re.IGNORECASE))


def _table(path: Path, encoding: Encoding, given: set[str]) -> Iterator[tuple[int, Record]]:
    def has_names(cells: list[str]) -> bool:
        names = set(map(column_key, cells))
        is_usual = any(re.search(r"(loss|\bvalue|\bstep)\W*$", name) for name in names)
        is_data = any(_is_number(part) for cell in cells for part in re.split("[;\t]", cell))
        return bool(given & names) or (is_usual and not is_data)

    def has_step(cells: list[str]) -> bool:
        """A title may well end in `loss`, but has no step beside that."""
        is_step = (len(words(cell)) < 3 and (step_rank(cell) or column_key(cell) == "epoch") for cell in cells)
        return sum(map(bool, cells)) > 1 and has_names(cells) and any(is_step) and not any(map(_is_number, cells))

    table = Table(path, encoding, has_step, lambda cells: sum(map(bool, cells)) > 1 and has_names(cells), has_names)
    if not table.header_line:
        return
    if any(map(_is_number, table.header)):
        raise InputError(f"{path} has no header. Add a first line that names its columns, such as step,loss.")
    names = [name.strip() for name in table.header]
    if twice := [name for name, count in Counter(names).items() if count > 1 and is_loss(name)]:
        raise InputError(f"{path} has two columns called '{twice[0]}'. Rename one, and choose with --loss-column.")
    # Where commas do not part the cells, one inside a number is its decimal mark. In a step it may group thousands.
    decimal = [table.delimiter != "," and not step_rank(name) for name in names]
    for line, cells in table.rows(short_rows=True):
        if [cell.strip() for cell in cells] != names:  # a header that a restart wrote again
            yield (
                line,
                {name: cell.replace(",", ".") if comma else cell for name, cell, comma in zip(names, cells, decimal)},
            )


def _lines(path: Path, encoding: Encoding) -> Iterator[tuple[int, Record]]:
    is_json = suffix(path) in (".jsonl", ".ndjson")
    for number, line in enumerate(decode(path, encoding, by_line=True), 1):
        record = None
        with suppress(ValueError, RecursionError):
            record = flat(json.loads(line)) if line.lstrip().startswith("{") else None
        if line.strip():
            yield number, record or ({} if is_json else _pairs(COLOUR.sub("", line[:10_000])))


def _pairs(line: str) -> Record:
    record: Record = {}
    for before, name, value in PAIR.findall(line):
        if step_rank(name) and float(value.replace(",", "")) % 1:  # as in source code that the trainer echoes
            continue
        if step_rank(name):
            name = name.lower()  # one stage of a script may print `step`, and the next `Step`
        qualified = before and before.lower() not in LOG_LEVELS and not step_rank(name)
        record.setdefault(f"{before} {name}" if qualified else name, value.replace(",", ""))
    if leading := re.match(r"\s*(\d+)\s+[A-Za-z]", line):
        record[LEADING_NUMBER] = leading[1]
    rest = PAIR.sub(lambda pair: pair[1] or "" if step_rank(pair[2]) else "", line)
    if HELD_OUT & set(words(rest)):  # as in `[eval] step 100 loss 3.1`
        record["split"] = "val"
    return record
