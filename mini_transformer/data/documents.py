"""Reads a file's documents. Each kind of file has a reader, and a document without text is None or blank."""

import itertools
import math
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from mini_transformer.config.schema import DataConfig
from mini_transformer.data.rows import JSON_LINES, RowReader, find_column
from mini_transformer.data.text import BLOCK, Encoding, decode, first_not_text, open_bytes, suffix
from mini_transformer.errors import InputError, first_line

Document = str | Iterator[str] | None  # a text file comes in blocks, as it may be of any size
LOOK_AHEAD = 1000  # rows without the column before a source is refused
CHAT_COLUMNS = ("messages", "conversations", "conversation")
# Between stories. In the middle of a sentence, or in quotes, the marker is only being talked about.
MARKER = re.escape("<|endoftext|>")
IN_A_SENTENCE = rf"""(?<=[^\n.!?"'”’] ){MARKER} +(?![ \n])"""
IN_QUOTES = "|".join(f"(?<={quote}){MARKER}{quote}" for quote in "\"'`")
SEPARATOR = re.compile(rf"\n* *(?!{IN_A_SENTENCE}|{IN_QUOTES}){MARKER} *\n*")
MAX_WORDS_IN_A_NAME = 6
HELD_BACK = 256  # characters at the end of a block, where a separator may have begun


def wanted_columns(config: DataConfig) -> list[str]:
    if isinstance(config.column, list):
        return [str(name) for name in config.column]
    listed = re.fullmatch(r"\[(.+)]", str(config.column))
    return [name.strip(" '\"") for name in listed[1].split(",")] if listed else [str(config.column)]


def find_columns(names: Collection[str], config: DataConfig, where: object) -> dict[str, str]:
    """Those of data.column that are among `names`, with their spelling there."""
    found = {wanted: name for wanted in wanted_columns(config) if (name := find_column(names, wanted, where))}
    if not found and config.column == "text":
        return next(({"text": chat} for chat in CHAT_COLUMNS if chat in names), {})
    return found


def require_columns(names: Iterable[str], found: Iterable[str], config: DataConfig, where: object) -> None:
    if missing := set(wanted_columns(config)) - set(found):
        listing = ", ".join(repr(name[:40]) for name in itertools.islice(names, 30))
        raise InputError(
            f"{where} has no column '{min(missing)}', only {listing}. Name the one with the text as data.column, "
            "or several to be joined as data.column=[a,b]."
        )


def text_of(values: Iterable[Any], where: str) -> str:
    """The values that are not empty, a line each."""
    text = "\n".join(filter(None, (_text(value, where) for value in values)))
    if first_not_text(text) is not None:
        raise InputError(f"{where}: the text has a NUL or half a surrogate pair. Mend or drop the row.")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _text(value: Any, where: str) -> str | None:
    if isinstance(value, int | float):
        return None if math.isnan(value) else str(value)
    if isinstance(value, str | None):
        return value
    if isinstance(value, list) and all(isinstance(line, str | None) for line in value):
        return "\n".join(line or "" for line in value)
    if isinstance(value, list) and all(
        isinstance(turn, dict) and {"content", "value", "text", "tool_calls"} & set(turn) for turn in value
    ):
        return text_of([_turn(turn, where) for turn in value], where)
    raise InputError(
        f"{where}: found a {type(value).__name__} where text or chat turns should be. Choose another data.column."
    )


def _turn(turn: dict[str, Any], where: str) -> str:
    said = text_of([turn.get(key) for key in ("content", "value", "text")], where)
    speaker = turn.get("role") or turn.get("from")
    return f"{speaker}: {said}" if speaker and said else said


def from_records(records: Iterable[tuple[str, Any]], config: DataConfig, source: object) -> Iterator[Document]:
    """The text of each (place, record), where a record is a mapping or the text itself."""
    found: set[str] = set()
    keys: dict[str, None] = {}
    beside_text: set[str] = set()  # the keys of the rows that have the column
    elsewhere: dict[str, str] = {}  # keys with text in the rows that lack it, and where first
    columns_among = lru_cache(maxsize=64)(lambda names: find_columns(names, config, source))
    for count, (place, record) in enumerate(records):
        values, where = [record], f"{source}, {place}"
        if isinstance(record, dict):
            columns = columns_among(tuple(record))
            values, keys = [record[name] for name in columns.values()], keys | dict.fromkeys(record)
            found.update(columns)
            if columns:
                beside_text.update(record)
            else:
                elsewhere = {key: where for key, value in record.items() if _is_prose(value)} | elsewhere
            if not found and count >= LOOK_AHEAD:
                break
        unread = elsewhere.keys() - beside_text
        if unread and found:
            key = min(unread)
            both = ",".join([*wanted_columns(config), key])
            raise InputError(
                f"{elsewhere[key]} has its text under '{key}'. To read that too, set data.column=[{both}]."
            )
        yield text_of(values, where)
    if keys:
        require_columns(keys, found, config, source)


def _is_prose(value: Any) -> bool:
    return bool(value) and (isinstance(value, list) or (isinstance(value, str) and not value.strip().isdecimal()))


def read_documents(path: Path, config: DataConfig) -> Iterator[Document]:
    """The documents of a file. One with a suffix that no reader claims is plain text."""
    return READERS.get(suffix(path), _plain)(path, config)


def has_columns(path: Path) -> bool:
    return READERS.get(suffix(path), _plain) is not _plain


def encoding_of(config: DataConfig) -> Encoding:
    remedy = "If it is text, name its encoding with data.encoding (such as latin-1 or utf-16); if not, leave it out."
    return Encoding(config.encoding, remedy)


def _plain(path: Path, config: DataConfig) -> Iterator[Document]:
    blocks = decode(path, encoding_of(config))
    empty = True
    for _, parts in itertools.groupby(_numbered(blocks), lambda part: part[0]):
        empty = False
        yield (text for _, text in parts)  # noqa: B031
    if empty:
        yield ""


def _numbered(blocks: Iterator[str]) -> Iterator[tuple[int, str]]:
    """Pieces of text, each with the number of its story."""
    story, text, at = 0, "", 0
    for block in itertools.chain(blocks, [None]):
        text += block or ""
        end = len(text) if block is None else max(len(text) - HELD_BACK, at)
        for found in _separators(text, at):
            if found.end() > end:
                end = min(end, found.start())
                break
            if found.start() > at:
                yield story, text[at : found.start()]
            story, at = story + 1, found.end()
        if end > at:
            yield story, text[at:end]
        text, at = text[max(end - 2, 0) :], min(end, 2)  # SEPARATOR looks two characters back


def _separators(text: str, start: int) -> Iterator[re.Match[str]]:
    if "<|endoftext|>" in text:  # far faster than the pattern
        yield from SEPARATOR.finditer(text, start)


def _rows(path: Path, config: DataConfig) -> Iterator[Document]:
    rows = RowReader(path, encoding_of(config), lambda names: bool(find_columns(names, config, path)))
    if rows.table and rows.header:
        columns = find_columns(rows.header, config, path)
        if not columns and any(len(cell.split()) > MAX_WORDS_IN_A_NAME for cell in rows.header):
            raise InputError(
                f"{path} seems to have no header. Add a first line that names its columns, one of them text."
            )
        require_columns(rows.header, columns, config, f"{path}, line {rows.table.header_line},")
    return from_records(((f"line {line}", row) for line, row in rows), config, path)


def _columnar(path: Path, config: DataConfig) -> Iterator[Document]:
    import pyarrow.ipc
    import pyarrow.parquet

    kind = "Parquet" if suffix(path) == ".parquet" else "Arrow"
    try:
        with open_bytes(path) as probe, open_bytes(path) as file:
            if kind == "Parquet":
                table = pyarrow.parquet.ParquetFile(file, buffer_size=BLOCK, pre_buffer=False)
            else:
                table = pyarrow.ipc.open_file(file) if probe.read(6) == b"ARROW1" else pyarrow.ipc.open_stream(file)
            names = (table.schema_arrow if kind == "Parquet" else table.schema).names
            columns = find_columns(names, config, path)
            require_columns(names, columns, config, path)
            rows = (row for batch in _batches(table, list(columns.values())) for row in batch.to_pylist())
            yield from from_records(((f"row {n}", row) for n, row in enumerate(rows, 1)), config, path)
    except (OSError, EOFError, zlib.error, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read {path} as {kind}: {first_line(error)}. Check or replace it.") from None


def _batches(table: Any, columns: list[str]) -> Iterator[Any]:
    if hasattr(table, "iter_batches"):
        return table.iter_batches(64, columns=columns, use_threads=False)
    batches = map(table.get_batch, range(table.num_record_batches)) if hasattr(table, "get_batch") else table
    return (batch.select(columns) for batch in batches)


READERS: dict[str, Callable[[Path, DataConfig], Iterator[Document]]] = {
    **dict.fromkeys((".txt", ".md"), _plain),
    **dict.fromkeys((*JSON_LINES, ".json", ".csv", ".tsv"), _rows),
    **dict.fromkeys((".parquet", ".arrow", ".feather"), _columnar),
}
