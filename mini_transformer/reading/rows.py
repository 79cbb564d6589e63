"""The one reader of rows, for a corpus, a log or a table of results. The file may be CSV, TSV, JSON or JSON Lines."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mini_transformer.errors import InputError
from mini_transformer.reading import text as limits
from mini_transformer.reading.table import HeaderTest, Table
from mini_transformer.reading.text import Encoding, decode, suffix, too_long

# Numbers stay as they are spelled.
JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=float, strict=False)
JSON_LINES = (".jsonl", ".ndjson")
Row = tuple[int, Any]  # a line's number, and a dict by column. In JSON it may be any value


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
        """For a file that starts with a bracket. A list of chat turns on each line is JSON Lines."""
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
