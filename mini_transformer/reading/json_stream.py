"""JSON values, one at a time, from a file of any size."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mini_transformer.errors import InputError
from mini_transformer.reading import text as limits
from mini_transformer.reading.text import Encoding, decode, too_long


def json_values(path: Path, encoding: Encoding, decoder: json.JSONDecoder) -> Iterator[tuple[int, Any]]:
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
            value, end = decoder.raw_decode(text, at)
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
        if len(text) - at > limits.MAX_RECORD:
            raise too_long(path, line)
        more = next(blocks, "")
        text, at, ended = text[at:] + more, 0, not more


def json_rows(
    path: Path, encoding: Encoding, decoder: json.JSONDecoder, is_wanted: Callable[[str], bool]
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Rows in a list, bare or wrapped as in trainer_state.json; or columns, if one of them has a wanted name."""
    for line, value in json_values(path, encoding, decoder):
        lists = _lists_in(value) if isinstance(value, dict) else {}
        rows = max((inner for inner in lists.values() if isinstance(inner[0], dict)), key=len, default=None)
        if rows is None and any(map(is_wanted, lists)):
            length = max(map(len, lists.values()))
            columns = {key: inner for key, inner in lists.items() if len(inner) == length}
            rows = [dict(zip(columns, cells)) for cells in zip(*columns.values())]
        yield from ((line, flat(row) if isinstance(row, dict) else {}) for row in rows or [value])


def _lists_in(record: dict[str, Any]) -> dict[str, list[Any]]:
    """pandas writes a column as a mapping from the rows' numbers."""
    lists = {}
    for key, inner in record.items():
        if isinstance(inner, dict) and len(record) > 1 and list(inner) == list(map(str, range(len(inner)))):
            inner = list(inner.values())
        if inner and isinstance(inner, list):
            lists[key] = inner
    return lists


def flat(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """With nested names joined as in `train/loss`."""
    row: dict[str, Any] = {}
    for key, value in record.items():
        name = prefix + key.replace(".", "/")
        row |= flat(value, f"{name}/") if isinstance(value, dict) else {name: value}
    return row
