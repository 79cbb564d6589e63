"""The files that a user's code reads while it trains. A run is reused only while they hold what they held."""

import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import FrameType

from mini_transformer.plugins.imports import OURS, is_users
from mini_transformer.plugins.lookup import Variants
from mini_transformer.storage.code import Code
from mini_transformer.storage.files import file_hash

Reads = dict[str, str | None]  # a digest of each file, or None if it is missing
# What these open is their own affair, even if the user's code called them.
NOT_THE_USERS_DOING = re.compile(rf"<frozen importlib|linecache|torch.(_dynamo|_inductor)|^{re.escape(OURS)}")
_recorders: dict[int, "_Recorder"] = {}  # by thread


def _home(code: Code) -> Path:
    """Files in here are named from here, so that a project may move."""
    entry = next(iter(code.entries))
    return Path(code.places[entry]).parent if entry in code.places else Path.cwd()


def _digest(path: Path) -> str | None:
    return file_hash(path)[:16] if path.is_file() and os.access(path, os.R_OK) else None


def changed_file(reads: Reads, code: Code) -> str | None:
    return next((name for name, digest in reads.items() if _digest(_home(code) / name) != digest), None)


class _Recorder:
    def __init__(self, code: Code, reads: Reads, save: Callable[[Reads], None]) -> None:
        self.code, self.reads, self.save, self.home = code, dict(reads), save, _home(code)
        self.outputs: set[str] = set()

    def note(self, path: Path, is_output: bool = False) -> None:
        """Keeps the digest that a file had when it was first opened. A file that the code writes is no input."""
        name = (path.relative_to(self.home) if path.is_relative_to(self.home) else path).as_posix()
        if is_output and name not in self.outputs:
            self.outputs.add(name)
            self.reads.pop(name, None)
            self.save(self.reads)
        elif name not in self.outputs and name not in self.reads:
            self.reads[name] = _digest(path)
            self.save(self.reads)

    def note_packages(self) -> None:
        """Notes the imported modules of the user's packages that the snapshot does not hold."""
        for name, module in list(sys.modules.items()):
            file = vars(module).get("__file__") if name.partition(".")[0] in self.code.packages else None
            if file and file not in self.code.places.values():
                self.note(Path(file))

    def is_called_by_user(self, frame: FrameType | None) -> bool:
        while frame and not NOT_THE_USERS_DOING.search(file := frame.f_code.co_filename):
            if is_users(file) or file in self.code.places.values():
                return True
            frame = frame.f_back
        return False


def _audit(event: str, arguments: tuple) -> None:
    if event == "open" and (recorder := _recorders.get(threading.get_ident())) and not isinstance(arguments[0], int):
        path = os.path.abspath(os.fsdecode(arguments[0]))
        is_data = is_users(path) and not re.match("/(proc|sys|dev(?!/shm/))/", path)
        if is_data and recorder.is_called_by_user(sys._getframe(1)):
            recorder.note(Path(path), is_output=bool(arguments[2] & (os.O_WRONLY | os.O_CREAT)))


@cache
def _listen() -> None:
    """Installs the audit hook once, since it cannot be removed."""
    sys.addaudithook(_audit)


@contextmanager
def recording_reads(variants: Variants, so_far: Reads, save: Callable[[Reads], None]) -> Iterator[None]:
    """Records what the variants' code opens, from its first import. `save` is called whenever the list grows."""
    if not variants.code:
        yield
        return
    _listen()
    recorder = _recorders[threading.get_ident()] = _Recorder(variants.code, so_far, save)
    try:
        with variants.running():
            recorder.note_packages()
            yield
        recorder.note_packages()  # those that were imported on the way
    finally:
        del _recorders[threading.get_ident()]
