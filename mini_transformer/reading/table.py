"""Rows under a header, with commas, semicolons or tabs between their cells."""

import csv
import itertools
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from mini_transformer.errors import InputError
from mini_transformer.reading import text
from mini_transformer.reading.text import Encoding, decode, too_long

MAX_TITLE_LINES = 50  # above the header, empty ones apart
MAX_ROWS_ABOVE = 3  # lines of a title that have as many cells as the header. More are taken for data.
HeaderTest = Callable[[list[str]], bool]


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
        csv.field_size_limit(text.MAX_RECORD)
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
