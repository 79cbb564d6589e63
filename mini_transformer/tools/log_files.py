"""Any trainer's log as records: a CSV, JSON, JSON Lines, or what it printed."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from mini_transformer.data.rows import JSON_LINES, RowReader, column_key, flat
from mini_transformer.data.text import Encoding, decode, suffix
from mini_transformer.errors import InputError
from mini_transformer.study.output import COLOUR, compile_regex
from mini_transformer.tools.log_columns import HELD_OUT, LEADING_NUMBER, LogRecord, kind_of, words

NUMBER = r"[-+]?(?:\d{1,3}(?:,\d{3})+(?![\d.])|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan\b|inf\b)"
# A name of one or two words, then `name value`, `name=value` or `name: value`, with or without quotes.
PAIR = re.compile(
    rf"""(?:\b([a-z]+) )?\b([a-z_][\w/.-]{{0,80}})['"]?(?:\s*[:=]\s*|\s+)['"\[(]?\s*(?:tensor\()?({NUMBER})""",
    re.IGNORECASE,
)
GROUPS = ("step", "loss", "val_loss", "lr")  # of --pattern
USUAL_COLUMNS = ("loss", "step", "value")
LOG_LEVELS = ("debug", "info", "warning", "error")
TAGS, PHASES = ("tag", "metric", "key", "name", "variable"), ("split", "phase", "mode", "stage", "set", "type", "event")


def compile_log_pattern(text: str) -> re.Pattern[str]:
    pattern = compile_regex(text, "--pattern")
    if "loss" not in pattern.groupindex or not set(pattern.groupindex) <= set(GROUPS):
        raise InputError(f"--pattern needs a group (?P<loss>...). Its groups may be named {', '.join(GROUPS)}.")
    return pattern


def records_by_pattern(path: Path, encoding: Encoding, pattern: re.Pattern[str]) -> Iterator[tuple[int, LogRecord]]:
    """A record for each line, from the named groups that match in it."""
    has_matched = False
    for number, line in enumerate(decode(path, encoding, by_line=True), 1):
        record: LogRecord = {}
        for match in pattern.finditer(COLOUR.sub("", line[:10_000]).rstrip("\n")):
            record |= {name: text for name, text in match.groupdict().items() if text is not None}
        has_matched |= "loss" in record
        yield number, record
    if not has_matched:
        raise InputError(f"No line of {path} gives a loss with --pattern '{pattern.pattern}'.")


def read_records(path: Path, encoding: Encoding, given: set[str]) -> Iterator[tuple[int, LogRecord]]:
    """Yields (line, record). A line that gives nothing has an empty record. `given` has the names asked for."""
    start = "" if suffix(path) == ".json" else next(filter(str.strip, decode(path, encoding, by_line=True)), "")
    start = start[:10_000].casefold()
    has_cells = re.search("[,;\t]", start) and not PAIR.search(start) and start[0] != "{"
    is_a_header = has_cells and any(name in column_key(start) for name in (*given, *USUAL_COLUMNS))
    has_rows = suffix(path) in (".csv", ".tsv", ".json") or is_a_header
    records = _rows(path, encoding, given) if has_rows else _lines(path, encoding)
    return ((line, _widened(record)) for line, record in records)


def _rows(path: Path, encoding: Encoding, given: set[str]) -> Iterator[tuple[int, LogRecord]]:
    def has_a_loss(names: list[str]) -> bool:
        return any(kind_of(name) in ("loss", "val") or column_key(name) in (*given, "value") for name in names)

    def has_a_step_too(names: list[str]) -> bool:
        """A title may well end in `loss`, but has no step beside that."""
        return has_a_loss(names) and any(kind_of(name) == "step" or column_key(name) == "epoch" for name in names)

    def has_several_names(names: list[str]) -> bool:
        return has_a_loss(names) and sum(map(bool, names)) > 1

    reader = RowReader(path, encoding, has_a_step_too, has_several_names, has_a_loss, short_rows=True)
    if any(re.fullmatch(r"\s*[-+]?[\d.,]+([eE][-+]?\d+)?\s*", name) for name in reader.header):
        raise InputError(f"{path} has no header. Add a first line that names its columns, such as step,loss.")
    for line, row in reader.flat_rows():
        if reader.delimiter != ",":  # then a comma in a number is its decimal mark. In a step it may group thousands
            row = {name: cell if kind_of(name) == "step" else cell.replace(",", ".") for name, cell in row.items()}
        yield line, row


def _widened(record: LogRecord) -> LogRecord:
    """Gives the usual form to a long table's row, such as (step, tag, value), or to one whose `split` is held out."""
    lower = {name.casefold(): name for name in record}
    tag = next((lower[name] for name in TAGS if name in lower and isinstance(record[lower[name]], str)), None)
    if tag and "value" in lower:
        record[record.pop(tag).strip()] = record.pop(lower["value"])
    if any(HELD_OUT.intersection(words(str(record[lower[name]]))) for name in PHASES if name in lower):
        return {f"val {name}" if kind_of(name) == "loss" else name: cell for name, cell in record.items()}
    return record


def _lines(path: Path, encoding: Encoding) -> Iterator[tuple[int, LogRecord]]:
    is_json = suffix(path) in JSON_LINES
    for number, line in enumerate(decode(path, encoding, by_line=True), 1):
        record = None
        with suppress(ValueError, RecursionError):
            record = flat(json.loads(line)) if line.lstrip().startswith("{") else None
        if line.strip():
            yield number, record or ({} if is_json else _pairs(COLOUR.sub("", line[:10_000])))


def _pairs(line: str) -> LogRecord:
    record: LogRecord = {}
    for before, name, value in PAIR.findall(line):
        if kind_of(name) == "step" and float(value.replace(",", "")) % 1:  # as in source code that the trainer echoes
            continue
        if kind_of(name) == "step":
            name = name.lower()  # one stage of a script may print `step`, and the next `Step`
        qualified = before and before.lower() not in LOG_LEVELS and kind_of(name) != "step"
        record.setdefault(f"{before} {name}" if qualified else name, value.replace(",", ""))
    if leading := re.match(r"\s*(\d+)\s+[A-Za-z]", line):
        record[LEADING_NUMBER] = leading[1]
    rest = PAIR.sub(lambda pair: pair[1] or "" if kind_of(pair[2]) == "step" else "", line)
    if HELD_OUT & set(words(rest)):  # as in `[eval] step 100 loss 3.1`
        record["split"] = "val"
    return record
