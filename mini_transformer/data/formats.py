"""One reader for each kind of file. A reader yields documents; one without text is None or blank."""

import itertools
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mini_transformer.config.schema import DataConfig
from mini_transformer.data.records import Document, find_columns, from_records, require_columns
from mini_transformer.errors import InputError, first_line
from mini_transformer.reading.rows import JSON_LINES, RowReader
from mini_transformer.reading.text import BLOCK, Encoding, decode, open_bytes, suffix

# Between stories. In the middle of a sentence, or in quotes, the marker is only being talked about.
MARKER = re.escape("<|endoftext|>")
IN_A_SENTENCE = rf"""(?<=[^\n.!?"'”’] ){MARKER} +(?![ \n])"""
IN_QUOTES = "|".join(f"(?<={quote}){MARKER}{quote}" for quote in "\"'`")
SEPARATOR = re.compile(rf"\n* *(?!{IN_A_SENTENCE}|{IN_QUOTES}){MARKER} *\n*")
MAX_WORDS_IN_A_NAME = 6
HELD_BACK = 256  # characters at the end of a block, where a separator may have begun


def read(path: Path, config: DataConfig) -> Iterator[Document]:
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
