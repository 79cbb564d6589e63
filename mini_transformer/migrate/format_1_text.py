"""How format 1 read local text, for data.read_as_format_1. A folder had no splits, and a text file was one document."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mini_transformer.config.schema import DataConfig
from mini_transformer.data import formats
from mini_transformer.data.folders import walk
from mini_transformer.data.records import Document, find_column, text_of
from mini_transformer.reading.json_stream import json_values
from mini_transformer.reading.table import Table
from mini_transformer.reading.text import decode, suffix

SUFFIXES = (".txt", ".md", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


def files(text: str) -> list[Path]:
    """Of a file, a folder or a glob."""
    path = Path(os.path.expanduser(text))
    matches = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))
    found = sorted({file for match in matches for file in (walk(match) if match.is_dir() else [match])})
    known = [file for file in found if suffix(file) in SUFFIXES and file.suffix.lower() != ".zst"]
    return [file for file in found if file in known or file == path or file.suffix == path.suffix != ""]


def read(path: Path, config: DataConfig) -> Iterator[Document]:
    encoding, column = formats.encoding_of(config), str(config.column)
    if suffix(path) in (".csv", ".tsv"):
        table = Table(path, encoding, lambda names: bool(find_column(names, column, path)))
        if name := find_column(table.header, column, path):
            yield from (row[table.header.index(name)] for _, row in table.rows(quotes_always_join=True))
    elif suffix(path) in (".json", ".jsonl", ".ndjson"):
        for line, value in json_values(path, encoding, formats.JSON):
            for row in _unwrapped(value, column, path):
                cell = row.get(find_column(row, column, path)) if isinstance(row, dict) else row
                yield text_of([cell], f"{path}, line {line}")
    elif suffix(path) == ".parquet":
        yield from formats.read(path, config)
    else:
        yield decode(path, encoding)


def _unwrapped(value: Any, column: str, path: Path) -> list[Any]:
    """Each item of an object's one list was a row."""
    if not isinstance(value, dict):
        return [value]
    if name := find_column(value, column, path):
        return value[name] if isinstance(value[name], list) else [value]
    lists = [inner for inner in value.values() if isinstance(inner, list)]
    return lists[0] if len(lists) == 1 and all(isinstance(item, dict) for item in lists[0]) else [value]
