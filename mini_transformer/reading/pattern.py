"""A run's result, as the last match of a regular expression in what it printed."""

import re
from typing import NamedTuple

from mini_transformer.errors import InputError

NOT_FINITE = r"[-+]?(?:nan|inf(?:inity)?)\b"
NUMBER = re.compile(rf"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:e[-+]?\d+)?|{NOT_FINITE}", re.IGNORECASE)
COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")


class Found(NamedTuple):
    value: float
    matches: int


def compile_regex(text: str, key: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.MULTILINE)
    except (re.error, RecursionError, OverflowError) as error:
        raise InputError(f"{key} '{text}' is not a regular expression: {error}.") from None


def compile_pattern(text: str, key: str) -> re.Pattern[str]:
    pattern = compile_regex(text, key)
    if pattern.groups > 1 and "value" not in pattern.groupindex:
        raise InputError(f"{key} '{text}' has {pattern.groups} groups. Name the one with the result: (?P<value>...).")
    return pattern


def last_number(pattern: re.Pattern[str], output: str) -> Found:
    """Raises ValueError with the reason if there is none."""
    output = COLOUR.sub("", output)
    group = pattern.groupindex.get("value", pattern.groups)
    matches = [match for match in pattern.finditer(output) if match[group] is not None]
    if not matches:
        raise ValueError(f"nothing matches '{pattern.pattern}'")
    last = matches[-1]
    start, end = last.span(group)
    if not group:  # the result is the last number in the match
        start = [start, *(number.start() for number in NUMBER.finditer(output, start, end))][-1]
    start += len(output[start:end]) - len(output[start:end].lstrip())
    number = NUMBER.match(output, start)  # whole, should the pattern stop short of its exponent
    if not number or (group and re.search(r"\w", output[number.end() : end])):
        raise ValueError(f"the last match, '{output[start:end][:40]}', is not a number")

    # A pattern for digits would pass over a later `nan`, and give the last loss before the run diverged.
    label = r"[\d.]+".join(map(re.escape, re.split(r"\d[\d.]*", output[last.start() : start].strip())))
    if label and re.compile(rf"{label}\s*(?i:{NOT_FINITE})").search(output, number.end()):
        return Found(float("nan"), len(matches))
    return Found(float(number[0]), len(matches))
