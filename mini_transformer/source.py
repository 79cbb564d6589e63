"""The hash of the code that makes a run. Any edit changes it, except to comments, docstrings and layout."""

import ast
import hashlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from mini_transformer.errors import InputError

PACKAGE = Path(__file__).parent
# All that cannot affect a run's result. Every other file counts, a new one included.
ABLATION_LAYER = ("stats/", "study/", "report/", "tools/", "api.py")
OUTPUT = ("console.py", "config/help.py", "run/sample.py", "run/summary.py", "monitor/plots.py")
NOT_HASHED = (*ABLATION_LAYER, *OUTPUT, "__init__.py", "__main__.py", "cli.py")


def hash_sources(files: Mapping[str, bytes]) -> str:
    """Hashes the files' names and syntax trees."""
    trees = [(name, _tree_hash(files[name])) for name in sorted(files)]
    return hashlib.sha256(repr(trees).encode()).hexdigest()[:16]


@cache
def _tree_hash(source: bytes) -> str:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # importing the file reports this
        return hashlib.sha256(source).hexdigest()
    for node in ast.walk(tree):
        can_have_docstring = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
        if can_have_docstring and ast.get_docstring(node, clean=False) is not None:  # type: ignore[arg-type]
            del node.body[0]  # type: ignore[attr-defined]
    return hashlib.sha256(ast.unparse(tree).encode()).hexdigest()


def _trainer_files() -> dict[str, bytes]:
    paths = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("[!.]*.py")}
    return {name: path.read_bytes() for name, path in paths.items() if not name.startswith(NOT_HASHED)}


_AS_IMPORTED = _trainer_files()


def trainer_hash() -> str:
    """Hashes the trainer's files, as they were when this process imported the package."""
    return hash_sources(_AS_IMPORTED)


def require_unedited_trainer() -> None:
    """Refuses to start after an edit, since the running process may hold either version of the code."""
    if hash_sources(_trainer_files()) != trainer_hash():
        raise InputError(f"The code in {PACKAGE} has been edited since it was imported. Restart Python.")
