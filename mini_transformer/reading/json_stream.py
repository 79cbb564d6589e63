"""JSON values, one at a time, from a file of any size."""

import json
import re
from collections.abc import Iterator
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
