"""Finds the stored run that stands for a new one. Its key must match, and so must its code unless reuse=any_code."""

import glob
import itertools
import os
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from mini_transformer.config.schema import digest
from mini_transformer.errors import InputError
from mini_transformer.storage.folder import RunFolder


class WantedRun(Protocol):
    @property
    def prefix(self) -> str:
        """How the name of its folder begins, whatever code made it."""

    @property
    def key(self) -> str:
        """A hash of its settings and inputs."""

    @property
    def code_hash(self) -> str: ...

    def differences(self, folder: RunFolder) -> list[str]:
        """How a stored run differs in its settings and inputs."""

    def code_change(self, folder: RunFolder) -> str | None:
        """How a stored run differs in its code."""


def find_run(wanted: WantedRun, parent: Path, any_code: bool) -> RunFolder | None:
    """A run of today's code comes first, and then the newest."""
    paths = parent.glob(f"{glob.escape(wanted.prefix)}-*/run.json")
    of_other_code = []
    for path in sorted(paths, key=os.path.getmtime, reverse=True):
        folder = RunFolder(path.parent)
        with suppress(InputError):  # a neighbour that is damaged, or of a later format
            if folder.is_claimed and not wanted.differences(folder):
                if not wanted.code_change(folder):
                    return folder
                if folder.ended or folder.checkpoints:
                    of_other_code.append(folder)
    return of_other_code[0] if any_code and of_other_code else None


def new_folder(wanted: WantedRun, parent: Path) -> RunFolder:
    """The name gets a number if it is taken, as it is when only a file that the code reads has changed."""
    name = f"{wanted.prefix}-{digest(wanted.key, wanted.code_hash)[:8]}"
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    folders = (RunFolder(parent / name) for name in names)
    return next(
        one for one in folders if not one.is_claimed or not (wanted.differences(one) or wanted.code_change(one))
    )
