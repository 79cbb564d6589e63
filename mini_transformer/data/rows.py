"""The one reader of rows, for a corpus, a log or a table of results. The file may be CSV, TSV, JSON or JSON Lines."""

import csv
import itertools
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from mini_transformer.data import text as limits
from mini_transformer.data.text import Encoding, decode, suffix, too_long
from mini_transformer.errors import InputError

MAX_TITLE_LINES = 50  # above the header, empty ones apart
MAX_ROWS_ABOVE = 3  # lines of a title that have as many cells as the header. More are taken for data.
BLANK = ("", "na", "n/a", "#n/a", "null", "none", "-")  # how people write a cell without a value
HeaderTest = Callable[[list[str]], bool]
# Numbers stay as they are spelled.
JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=float, strict=False)
JSON_LINES = (".jsonl", ".ndjson")
Row = tuple[int, Any]  # a line's number, and a dict by column. In JSON it may be any value


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """The same for `Val Loss`, `val_loss` and `val/loss`."""
    return re.sub(r"[\s_/.-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def find_column(names: Collection[str], wanted: str, where: object) -> str | None:
    """The name that is `wanted`. One that is spelled more like it comes first."""
    spellings: list[Callable[[str], str]] = [str, lambda name: name.strip().casefold(), column_key]
    for spelling in spellings:
        found = [name for name in names if spelling(name) == spelling(wanted)]
        if len(found) > 1:
            raise InputError(f"{where}: the column '{wanted}' is ambiguous among {found}. Rename all but one.")
        if found:
            return found[0]
    return None


class Header(NamedTuple):
    line: int
    cells: list[str]
    delimiter: str

    @property
    def width(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


class Table:
    """A test says whether a row has the columns that the caller is after. The first that any row passes is used."""

    def __init__(self, path: Path, encoding: Encoding, *tests: HeaderTest) -> None:
        self.path, self.encoding = path, encoding
        csv.field_size_limit(limits.MAX_RECORD)
        first = next(self._top(tests[-1]), Header(0, [], ","))
        self.header_line, self.header, self.delimiter = next(filter(None, map(self._find_header, tests)), first)
        if len(self.header) == 1:
            self.delimiter = "\0"  # there is none, and `decode` lets no NUL through

    def _top(self, is_wanted: HeaderTest) -> Iterator[Header]:
        """The first lines, each split as if it were the header."""
        filled = ((number, line) for number, line in enumerate(self._lines(), 1) if line.strip(",;\t \n"))
        for number, line in itertools.islice(filled, MAX_TITLE_LINES + 1):
            splits = [Header(number, next(csv.reader([line], delimiter=d, skipinitialspace=True)), d) for d in ",;\t"]
            yield max(splits, key=lambda split: (len(split.cells) > 1 and is_wanted(split.cells), len(split.cells)))

    def _find_header(self, is_wanted: HeaderTest) -> Header | None:
        above, rows = list[Header](), self._top(is_wanted)
        for header in rows:
            if is_wanted(header.cells):
                break
            above.append(header)
        else:
            return None
        if not above:
            return header
        if other := next((row for row in rows if is_wanted(row.cells) and row.cells != header.cells), None):
            raise InputError(
                f"{self.path}: lines {header.line} and {other.line} could both be the header. "
                "Remove the lines above the real one, or name its columns as it does."
            )
        if sum(row.width == header.width for row in above) > MAX_ROWS_ABOVE:
            raise InputError(f"{self.path}: the header seems to be on line {header.line}, below some rows. Move it up.")
        return header

    def _lines(self, after: int = 0) -> Iterator[str]:
        return itertools.islice(decode(self.path, self.encoding, by_line=True), after, None)

    def _has_a_row_a_line(self) -> bool:
        """Whether every line has the header's number of cells. If so, a quote is text and does not join lines.

        A short CSV could have that shape by chance, so it needs over 20 rows.
        """
        count = 0
        for line in filter(str.strip, self._lines(self.header_line)):
            if line.count(self.delimiter) != len(self.header) - 1:
                return False
            count += 1
        return len(self.header) > 1 and (self.delimiter == "\t" or count > 20)

    def _holds_rows(self, cell: str) -> bool:
        """Whether a stray quote in a TSV has made one cell of the rows below it."""
        if self.delimiter != "\t" or "\n" not in cell:
            return False
        lines = cell.split("\n")
        return sum(line.strip().count("\t") == len(self.header) - 1 for line in lines) > max(0.8 * len(lines), 3)

    def rows(self, short_rows: bool) -> Iterator[tuple[int, list[str]]]:
        """Each row with the number of its first line. A short row is refused, or else filled with empty cells."""
        top = itertools.islice(self._lines(self.header_line - 1), 2)
        spaced = all(line.partition(self.delimiter)[2].startswith(" ") for line in top)  # typed as "a, b"
        reader = partial(csv.reader, delimiter=self.delimiter, skipinitialspace=spaced, strict=True)
        needed = max(i for i, cell in enumerate(self.header) if cell.strip()) + 1

        def alone(line: str) -> list[str]:
            with suppress(csv.Error):
                if len(row := next(reader([line]), [])) == len(self.header):
                    return row
            return line.rstrip("\n").split(self.delimiter)

        lines, number = self._lines(self.header_line), self.header_line + 1
        rows: Any = map(alone, lines) if self._has_a_row_a_line() else reader(lines)
        try:
            for row in rows:
                short = len(row) < needed and not short_rows and any(map(str.strip, row))
                if short or any(map(str.strip, row[needed:])):
                    raise csv.Error(f"{len(row)} cells under a header of {needed}")
                if any(map(self._holds_rows, row)):
                    raise csv.Error("a quote opens there, and takes in the rows below it")
                yield number, row + [""] * (len(self.header) - len(row))
                number = self.header_line + rows.line_num + 1 if hasattr(rows, "line_num") else number + 1
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(self.path, number) from None
            raise InputError(
                f"{self.path}, line {number} is broken ({error}). Close any stray quote, and "
                "put a cell in double quotes if it holds a delimiter, a line break or a (doubled) quote."
            ) from None


class RowReader:
    """A test says whether some names are the columns that the caller wants. The strictest test comes first."""

    def __init__(self, path: Path, encoding: Encoding, *tests: HeaderTest, short_rows: bool = False) -> None:
        self.path, self.encoding, self.tests, self.short_rows = path, encoding, tests, short_rows
        self.table = None if suffix(path) in (".json", *JSON_LINES) else Table(path, encoding, *tests)
        self.header = self.table.header if self.table else []
        self.delimiter = self.table.delimiter if self.table else ","

    def __iter__(self) -> Iterator[Row]:
        if self.table:
            return self._table_rows(self.table)
        return self._json_lines() if suffix(self.path) in JSON_LINES else self._json_rows()

    def flat_rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        return iter(self) if self.table else ((line, flat(row)) for line, row in self)

    def _is_wanted(self, name: str) -> bool:
        return self.tests[-1]([name])

    def _table_rows(self, table: Table) -> Iterator[Row]:
        names = [name.strip() for name in table.header]
        if twice := [name for name, count in Counter(names).items() if count > 1 and self._is_wanted(name)]:
            raise InputError(f"{self.path}: the column '{twice[0]}' is ambiguous, since there are two. Rename one.")
        for line, cells in table.rows(self.short_rows) if names else []:
            is_header_again = len(names) > 1 and [cell.strip() for cell in cells] == names  # as after a restart
            if not is_header_again:
                yield line, dict(zip(names, cells))

    def _json_lines(self) -> Iterator[Row]:
        for number, line in enumerate(decode(self.path, self.encoding, by_line=True), 1):
            if number == 1 and line.lstrip().startswith("[") and self._is_one_array():
                raise InputError(
                    f"{self.path} holds one JSON array, and not a record on each line. Rename it to .json."
                )
            try:
                yield number, JSON.decode(line) if line.strip() else None
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", "nested too deeply")
                raise InputError(
                    f"{self.path}, line {number} is not valid JSON ({reason}). Mend or remove it."
                ) from None

    def _is_one_array(self) -> bool:
        """Tells a JSON array from JSON Lines that has a list of chat turns on each line."""
        first, *rest = itertools.islice(filter(str.strip, decode(self.path, self.encoding, by_line=True)), 2)
        if rest:
            return not rest[0].lstrip().startswith("[") and not first.rstrip().endswith("]")
        return not re.search(r'"(role|from)"\s*:', first[:1000]) or bool(
            re.search(r'"(messages|conversations)"', first)
        )

    def _json_rows(self) -> Iterator[Row]:
        values = _json_values(self.path, self.encoding)
        first = list(itertools.islice(values, 2))
        for line, value in itertools.chain(first, values):
            rows = self._unwrapped(value, is_alone=len(first) == 1) if isinstance(value, dict) else [value]
            yield from ((line, row) for row in rows)

    def _unwrapped(self, record: dict[str, Any], is_alone: bool) -> list[Any]:
        """An object may wrap its rows, as {"data": [records]} does. A file's only object may hold whole columns."""
        lists = _lists_in(record)
        of_records = [name for name, items in lists.items() if isinstance(items[0], dict)]
        wanted = [name for name in lists if self._is_wanted(name)]
        if len(of_records) == 1 and (of_records == wanted or not self.tests[0](list(record))):
            rows = lists[of_records[0]]
            is_one_chat = bool(wanted) and bool({"role", "from"} & set(rows[0]))
            return [record] if is_one_chat else rows
        if is_alone and wanted and not set(wanted) & set(of_records):
            length = max(len(lists[name]) for name in wanted)
            columns = {name: items for name, items in lists.items() if len(items) == length}
            if columns.keys() >= set(wanted) or self.tests[0](list(columns)):
                return [dict(zip(columns, cells)) for cells in zip(*columns.values())]
        return [record]


def _lists_in(record: dict[str, Any]) -> dict[str, list[Any]]:
    """pandas writes a column as a mapping from the rows' numbers."""
    lists = {}
    for key, inner in record.items():
        if isinstance(inner, dict) and len(record) > 1 and list(inner) == list(map(str, range(len(inner)))):
            inner = list(inner.values())
        if inner and isinstance(inner, list):
            lists[key] = inner
    return lists


def _json_values(path: Path, encoding: Encoding) -> Iterator[Row]:
    """Streams the items of a top-level array, or values that follow one another, from a file of any size."""
    blocks, gap = decode(path, encoding), re.compile(r"[^\s,]")
    text, at, line, in_array, ended = "", 0, 1, False, False
    while True:
        start = found.start() if (found := gap.search(text, at)) else len(text)
        line, at = line + text.count("\n", at, start), start
        if text[at : at + 1] == ("]" if in_array else "["):
            in_array, at = not in_array, at + 1
            continue
        if ended and at == len(text) and not in_array:
            return
        try:
            value, end = JSON.raw_decode(text, at)
            if ended or end < len(text):  # a number at the very end may continue in the next block
                yield line, value
                line, at = line + text.count("\n", at, end), end
                continue
        except RecursionError:
            raise InputError(f"{path}, line {line} is nested too deeply. Mend or remove it.") from None
        except json.JSONDecodeError as error:
            cut_off = error.pos >= len(text) - 16 or error.msg.startswith("Unterminated")
            if ended or not cut_off:
                line += text.count("\n", at, error.pos)
                raise InputError(f"{path}, line {line} is not valid JSON ({error.msg}). Mend it.") from None
        if len(text) - at > limits.MAX_RECORD:
            raise too_long(path, line)
        more = next(blocks, "")
        text, at, ended = text[at:] + more, 0, not more


def flat(record: object, prefix: str = "") -> dict[str, Any]:
    """Joins nested names as in `train/loss`. What is not a record gives an empty one."""
    row: dict[str, Any] = {}
    for key, value in record.items() if isinstance(record, dict) else []:
        name = prefix + key.replace(".", "/")
        row |= flat(value, f"{name}/") if isinstance(value, dict) else {name: value}
    return row
