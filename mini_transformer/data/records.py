"""The text of a record: one column, several joined, or the turns of a conversation."""

import itertools
import math
import re
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from typing import Any

from mini_transformer.config.schema import DataConfig
from mini_transformer.errors import InputError
from mini_transformer.reading.table import find_column
from mini_transformer.reading.text import NOT_TEXT

Document = str | Iterator[str] | None  # a text file comes in blocks, as it may be of any size
LOOK_AHEAD = 1000  # rows without the column before a source is refused
CHAT_COLUMNS = ("messages", "conversations", "conversation")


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
    if NOT_TEXT.search(text):
        raise InputError(f"{where}: the text has a NUL or half a surrogate pair. Mend or drop the row.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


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
