"""A file's text, compressed or not. Its encoding is never guessed."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from mini_transformer.errors import InputError, first_line

MAX_RECORD = 2**25  # characters in a row, line or JSON value
MAX_LOG_BYTES = 2**28
BLOCK = 2**20
# Binary files that people bring, by a pattern of their names.
BINARY_KINDS = {
    r"tfevents": "holds TensorBoard's events. Export the loss from TensorBoard as a CSV, and give that to `diagnose`",
    r"\.wandb$": "is W&B's binary log. Export the run's history as a CSV, and give that to `diagnose`",
    r"\.(bin|idx|npy|npz|pt|pth|pkl|safetensors)$": "holds token ids or other arrays, not text. Give the text itself",
    r"\.(zip|tar|tgz|7z|rar|xz|bz2)$": "is an archive. Unpack it, and give what it holds",
    r"\.(pdf|docx?|odt|epub|xlsx?|ods)$": "is not plain text. Save it as text, or as a CSV",
}


class Encoding(NamedTuple):
    name: str
    remedy: str  # for a file that is not in it


def given_encoding(name: str = "utf-8") -> Encoding:
    """The encoding of a log or a table of results, which --encoding sets."""
    return Encoding(name, "Name its encoding with --encoding, such as cp1252 or utf-16.")


def plain_name(path: Path) -> str:
    return re.sub(r"\.(gz|zst|zstd)$", "", path.name.lower())


def suffix(path: Path) -> str:
    return Path(plain_name(path)).suffix


def open_bytes(path: Path) -> Any:
    if path.suffix.lower() in (".zst", ".zstd"):
        import pyarrow

        return pyarrow.input_stream(str(path), "zstd")
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def require_small_log(path: Path) -> None:
    """The limit is on what the file holds once it is unpacked. `decode` reports a file that cannot be read."""
    size = 0
    with suppress(OSError, EOFError, zlib.error), open_bytes(path) as file:
        while size <= MAX_LOG_BYTES and (block := file.read(BLOCK)):
            size += len(block)
    if size > MAX_LOG_BYTES:
        raise InputError(f"{path} is past the limit of {MAX_LOG_BYTES >> 20} MB of text. Keep only steps and losses.")


def binary_kind(path: Path) -> InputError | None:
    found = (f"{path} {what}." for pattern, what in BINARY_KINDS.items() if re.search(pattern, plain_name(path)))
    return next(map(InputError, found), None)


def first_not_text(text: str) -> int | None:
    """Where the first NUL is, or else half a surrogate pair, which is what `surrogateescape` makes of a bad byte."""
    if (nul := text.find("\0")) >= 0:
        text = text[:nul]
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return nul if nul >= 0 else None


def too_long(path: Path, line: int) -> InputError:
    return InputError(f"{path}, line {line}: a record is past the limit of {MAX_RECORD:,} characters. Split it.")


def decode(path: Path, encoding: Encoding, by_line: bool = False) -> Iterator[str]:
    """A file's text in lines or blocks, without a BOM and with every line ending as LF."""
    line, (name, remedy) = 1, encoding
    try:
        with io.TextIOWrapper(open_bytes(path), name, errors="surrogateescape") as file:
            take = partial(file.readline, MAX_RECORD + 1) if by_line else partial(file.read, BLOCK)
            text = take().removeprefix("\ufeff")
            while text:
                if (bad := first_not_text(text)) is not None:
                    line += text.count("\n", 0, bad)
                    what = "holds a NUL byte" if text[bad] == "\0" else f"is not valid {name}"
                    raise binary_kind(path) or InputError(f"{path}, line {line} {what}. {remedy}")
                if len(text) > MAX_RECORD:
                    raise too_long(path, line)
                yield text
                line += text.count("\n")
                text = take()
    except LookupError:
        raise InputError(f"'{name}' is not a text encoding. Try utf-8, latin-1 or utf-16.") from None
    except UnicodeError:
        raise InputError(f"{path}, from line {line}, is not valid {name}. {remedy}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path} at line {line}: {first_line(error)}. Check or replace it.") from None
