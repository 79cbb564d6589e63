"""One reader for each kind of file. A reader yields documents, or None for a row without text."""

import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from mini_transformer.config.schema import DataConfig
from mini_transformer.errors import InputError, first_line

Document = str | Iterator[str] | None  # a text file comes in blocks, as it may be of any size
MAX_RECORD = 2**25  # characters in a row, line or JSON value
BLOCK = 2**20
LOOK_AHEAD = 1000  # rows without the column before a source is refused
NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # NUL, and what `surrogateescape` makes of a bad byte
# Numbers stay as they are spelled, and pandas' NaN is a missing value.
JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False)


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read(path: Path, config: DataConfig) -> Iterator[Document]:
    """The documents of a file. One with a suffix that no reader claims is plain text."""
    return READERS.get(suffix(path), _plain)(path, config)


def _open(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _too_long(path: Path, line: int) -> InputError:
    return InputError(f"{path}, line {line}: a record is past the limit of {MAX_RECORD:,} characters. Split it.")


def decode(path: Path, encoding: str, by_line: bool = False) -> Iterator[str]:
    """A file's text in lines or blocks, without a BOM and with every line ending as LF."""
    line = 1
    remedy = "If it is text, name its encoding with data.encoding (such as latin-1 or utf-16); if not, leave it out."
    try:
        with io.TextIOWrapper(_open(path), encoding, errors="surrogateescape") as file:
            take = partial(file.readline, MAX_RECORD + 1) if by_line else partial(file.read, BLOCK)
            text = take().removeprefix("\ufeff")
            while text:
                if bad := NOT_TEXT.search(text):
                    line += text.count("\n", 0, bad.start())
                    what = "holds a NUL byte" if bad[0] == "\0" else f"is not valid {encoding}"
                    raise InputError(f"{path}, line {line} {what}. {remedy}")
                if len(text) > MAX_RECORD:
                    raise _too_long(path, line)
                yield text
                line += text.count("\n")
                text = take()
    except LookupError:
        raise InputError(f"data.encoding={encoding} is not a text encoding. Try utf-8, latin-1 or utf-16.") from None
    except UnicodeError:
        raise InputError(f"{path}, from line {line}, is not valid {encoding}. {remedy}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path} at line {line}: {first_line(error)}. Check or replace it.") from None


def find_column(names: Iterable[str], wanted: str, where: object) -> str | None:
    """The name that is `wanted`, whatever its case and the spaces round it."""
    found = [name for name in names if name.strip().casefold() == wanted.strip().casefold()]
    if len(found) > 1 and found.count(wanted) != 1:
        raise InputError(f"{where}: the column '{wanted}' is ambiguous among {found}. Rename one, or set data.column.")
    return wanted if wanted in found else next(iter(found), None)


def no_column(names: Iterable[str], wanted: str, where: object) -> InputError:
    listing = ", ".join(repr(name[:40]) for name in itertools.islice(names, 30))
    return InputError(f"{where} has no column '{wanted}', only {listing}. Name the one with the text as data.column.")


def from_records(records: Iterable[tuple[str, Any]], column: str, source: object) -> Iterator[Document]:
    """The text of each (place, record), where a record is a mapping or the text itself."""
    found, others = False, dict[str, None]()
    for count, (place, value) in enumerate(records):
        if isinstance(value, dict):
            name = find_column(value, column, f"{source}, {place}")
            found = found or name is not None
            if not found:
                others |= dict.fromkeys(value)
                if count >= LOOK_AHEAD:
                    break
            value = None if name is None else value[name]
        if isinstance(value, int | float):
            value = None if value != value else str(value)
        if not isinstance(value, str | None):
            raise InputError(
                f"{source}, {place}: found a {type(value).__name__} where text should be. "
                "Name a column of strings as data.column."
            )
        if value and NOT_TEXT.search(value):
            raise InputError(f"{source}, {place}: the text has a NUL or half a surrogate pair. Mend or drop the row.")
        yield value and value.replace("\r\n", "\n").replace("\r", "\n")
    if others and not found:
        raise no_column(others, column, source)


def _plain(path: Path, config: DataConfig) -> Iterator[Document]:
    yield decode(path, config.encoding)


def _json_lines(path: Path, config: DataConfig) -> Iterator[Document]:
    def records() -> Iterator[tuple[str, Any]]:
        for number, line in enumerate(decode(path, config.encoding, by_line=True), 1):
            try:
                yield f"line {number}", JSON.decode(line) if line.strip() else None
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", "nested too deeply")
                raise InputError(f"{path}, line {number} is not valid JSON ({reason}). Mend or remove it.") from None

    return from_records(records(), config.column, path)


def _json_values(path: Path, encoding: str) -> Iterator[tuple[int, Any]]:
    """Streams (line, value) for the items of a top-level array, or for values that follow one another."""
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
            if ended or end < len(text):  # a number at the very end may go on in the next block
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
        if len(text) - at > MAX_RECORD:
            raise _too_long(path, line)
        more = next(blocks, "")
        text, at, ended = text[at:] + more, 0, not more


def _json(path: Path, config: DataConfig) -> Iterator[Document]:
    def records() -> Iterator[tuple[str, Any]]:
        for line, value in _json_values(path, config.encoding):
            items = [value]
            if isinstance(value, dict):  # {"text": [strings]} and {"data": [records]} wrap their rows
                name = find_column(value, config.column, path)
                lists = [value[key] for key in ([name] if name else value) if isinstance(value[key], list)]
                if len(lists) == 1 and (name or all(isinstance(item, dict) for item in lists[0])):
                    items = lists[0]
            yield from ((f"line {line}", item) for item in items)

    return from_records(records(), config.column, path)


def _table(path: Path, config: DataConfig) -> Iterator[Document]:
    lines = decode(path, config.encoding, by_line=True)
    number, first = next(((n, line) for n, line in enumerate(lines, 1) if line.strip(",;\t \n")), (0, ""))
    if not first:
        return
    csv.field_size_limit(MAX_RECORD)

    def header_of(line: str) -> tuple[list[str], str]:
        splits = [(next(csv.reader([line], delimiter=d, skipinitialspace=True), []), d) for d in ",;\t"]
        return max(splits, key=lambda split: (find_column(split[0], config.column, path) is not None, len(split[0])))

    header, delimiter = header_of(first)
    name = find_column(header, config.column, path)
    if name is None:
        for later, line in enumerate(itertools.islice(lines, 20), number + 1):
            if find_column(header_of(line)[0], config.column, path):
                raise InputError(f"{path}: the header seems to be on line {later}. Remove the lines above it.")
        raise no_column(header, config.column, f"{path}, line {number},")
    delimiter = delimiter if len(header) > 1 else "\0"  # with one column there is none: `decode` lets no NUL through
    second = next(lines, "")
    spaced = all(line.partition(delimiter)[2].startswith(" ") for line in (first, second))  # typed as "a, b"
    rows = csv.reader(itertools.chain([second], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    index, line_number = header.index(name), number + 1
    needed = max(i for i, cell in enumerate(header) if cell.strip()) + 1
    try:
        for row in rows:
            if any(cell.strip() for cell in row) and (len(row) < needed or any(c.strip() for c in row[needed:])):
                raise csv.Error(f"{len(row)} cells under a header of {needed}")
            yield row[index] if index < len(row) else None
            line_number = number + rows.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise _too_long(path, line_number) from None
        raise InputError(
            f"{path}, line {line_number} is broken ({error}). "
            "Put a cell in double quotes if it holds a delimiter, a line break or a (doubled) quote."
        ) from None


def _parquet(path: Path, config: DataConfig) -> Iterator[Document]:
    import pyarrow.parquet

    try:
        with _open(path) as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=BLOCK, pre_buffer=False)
            name = find_column(table.schema_arrow.names, config.column, path)
            if name is None:
                raise no_column(table.schema_arrow.names, config.column, path)
            batches = table.iter_batches(64, columns=[name], use_threads=False)
            values = (value for batch in batches for value in batch.column(0).to_pylist())
            yield from from_records(((f"row {n}", value) for n, value in enumerate(values, 1)), name, path)
    except (OSError, EOFError, zlib.error, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read {path} as Parquet: {first_line(error)}. Check or replace it.") from None


READERS: dict[str, Callable[[Path, DataConfig], Iterator[Document]]] = {
    ".txt": _plain,
    ".md": _plain,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": _table,
    ".tsv": _table,
    ".parquet": _parquet,
}
