"""Finds the user's source files, and imports them from a snapshot. A file that patches us or torch is refused."""

import ast
import importlib.util
import inspect
import linecache
import operator
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from mini_transformer.errors import VariantError, first_line
from mini_transformer.source import PACKAGE

FOLDER = "ffn_module"  # the package that a .py file and its siblings appear in
OURS = str(PACKAGE) + os.sep
STDLIB, TORCH = sysconfig.get_path("stdlib") + os.sep, os.path.dirname(torch.__file__) + os.sep


def is_users(file: str) -> bool:
    """Not part of Python, of an installed package, or of this one."""
    return not file.startswith((OURS, STDLIB, TORCH, "<frozen", "<eval")) and not re.search(
        r"(site|dist)-packages", file
    )


def is_torchs_or_pythons(file: str) -> bool:
    is_installed = re.search(r"(site|dist)-packages", file)
    return file.startswith(TORCH) or (file.startswith(STDLIB) and not is_installed)


def import_name(entry: str, module: str) -> str:
    return f"{FOLDER}.{Path(entry).stem}" if module.endswith(".py") else module


def users_frames(error: BaseException) -> list[traceback.FrameSummary]:
    frames = traceback.extract_tb(error.__traceback__)
    return [frame for frame in frames if is_users(frame.filename) or frame.filename in IMPORTER.places.values()]


def located(error: BaseException) -> str:
    """An error, with the last line of the user's code that it passed through."""
    what = f"{type(error).__name__}: {first_line(error)}"
    if isinstance(error, SyntaxError):
        return f"{error.filename}, line {error.lineno}: SyntaxError: {error.msg}"
    frames = users_frames(error)
    return f"{frames[-1].filename}, line {frames[-1].lineno}: {what}" if frames else what


def _root_of(top: str, beside: Path, installed_too: bool) -> Path | None:
    """The folder that the top-level module `top` is in, if it is the user's."""
    if top in sys.stdlib_module_names or top in ("__main__", "mini_transformer", ""):
        return None
    found = (finder.find_spec(top, None) for finder in sys.meta_path if finder is not IMPORTER)
    spec = next(filter(None, found), None)
    homes = [*(spec.submodule_search_locations or [spec.origin or ""])] if spec else []
    if homes and not is_users(homes[0]) and not installed_too:
        return None
    if (beside / f"{top}.py").is_file() or (beside / top).is_dir():
        return beside
    return Path(homes[0]).absolute().parent if homes else None


def _imports(node: ast.AST, in_functions_too: bool) -> Iterator[ast.Import | ast.ImportFrom]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Import | ast.ImportFrom):
            yield child
        elif in_functions_too or not isinstance(child, ast.FunctionDef):
            yield from _imports(child, in_functions_too)


class Sources:
    """Source files with the user's own that they import.

    A package may be a library of any size. So one that lies elsewhere is only named, and in one that lies beside the
    entry, an import inside a function is not followed.
    """

    def __init__(self, beside: Path) -> None:
        self.beside = beside
        self.files: dict[str, bytes] = {}
        self.places: dict[str, str] = {}
        self.packages: set[str] = set()

    def add_module(self, name: str, root: Path | None = None, is_entry: bool = False) -> str | None:
        """Adds a module and its parents. Returns its file's key, if it has one."""
        parts, key = name.split("."), None
        if (folder := root or _root_of(parts[0], self.beside, installed_too=is_entry)) is None:
            return None
        if parts[0] and (folder / parts[0]).is_dir():
            self.packages.add(parts[0])
            if not (root or is_entry or folder == self.beside or any(f"{parts[0]}/" in key for key in self.files)):
                return None
        for depth in range(1, len(parts) + 1):
            stem = "/".join(parts[:depth])
            key = next((key for key in (f"{stem}/__init__.py", f"{stem}.py") if (folder / key).is_file()), None)
            if key:
                self.add_file(key, folder / key, folder, is_entry and depth == len(parts))
        return key

    def add_file(self, key: str, path: Path, root: Path, is_entry: bool = False) -> None:
        if key in self.files:
            return
        self.files[key], self.places[key] = path.read_bytes(), str(path)
        package = key.split("/")[:-1]
        for node in _imports(ast.parse(self.files[key], path), in_functions_too=is_entry or not package):
            if isinstance(node, ast.Import):
                names, relative = [alias.name for alias in node.names], False
            else:
                start = package[: len(package) + 1 - node.level] if node.level else []
                base, relative = [*start, *filter(None, [node.module])], node.level > 0
                names = [".".join([*base, alias.name]) for alias in node.names]  # each may be a module
            for name in names:
                self.add_module(name, root if relative or name.split(".")[:1] == package[:1] else None)

    def add_imported(self, modules: Iterable[ModuleType]) -> None:
        """What running the files has shown them to import, as through importlib or a changed sys.path."""
        for module in modules:
            file = vars(module).get("__file__") or ""
            if file.endswith(".py") and is_users(file) and file not in self.places.values():
                self.add_module(module.__name__.removeprefix(f"{FOLDER}."))


class _Importer(MetaPathFinder, Loader):
    """Serves one set of files at a time, so that two versions of a helper never meet."""

    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}
        self.places: dict[str, str] = {}
        self.served: dict[str, ModuleType] = {}

    def serve(self, files: dict[str, bytes], places: dict[str, str]) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        self.files, self.places = files, places
        tops = (FOLDER, *(key.partition("/")[0].removesuffix(".py") for key in places))
        shadowed = [name for name in list(sys.modules) if name.startswith(tops) and self._key(name)]
        for name in [*self.served, *shadowed]:
            sys.modules.pop(name, None)
        self.served = {}

    def _key(self, name: str) -> str | None:
        """The file of a module, or "stem/" for a package that has none."""
        if name.partition(".")[0] in sys.stdlib_module_names:
            return None
        if name == FOLDER:
            return "/"
        stem = name.removeprefix(f"{FOLDER}.").replace(".", "/")
        for key in f"{stem}/__init__.py", f"{stem}.py":
            if key in self.places:
                return key
        if any(key.startswith(f"{stem}/") for key in self.places):
            return f"{stem}/"
        return None

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not (key := self._key(name)):
            return None
        spec = ModuleSpec(name, self, origin=self.places.get(key), is_package=key.endswith(("/", "/__init__.py")))
        spec.has_location = key in self.places
        if spec.origin and spec.submodule_search_locations is not None:
            spec.submodule_search_locations.append(os.path.dirname(spec.origin))
        return spec

    def exec_module(self, module: ModuleType) -> None:
        self.served[module.__name__] = module
        if (key := self._key(module.__name__)) in self.places:
            place, text = self.places[key], importlib.util.decode_source(self.files[key])
            linecache.cache[place] = len(text), None, text.splitlines(keepends=True), place
            exec(compile(self.files[key], place, "exec", dont_inherit=True), vars(module))


IMPORTER = _Importer()


def _namespaces() -> list[Any]:
    """The modules that may be patched, and their classes."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("mini_transformer.")]
    modules += [torch, torch.nn, torch.nn.functional, torch.nn.init, torch.optim]
    classes = {value for module in modules for value in vars(module).values() if issubclass(type(value), type)}
    return [*modules, *classes]


def _undo_patches(owner: Any, before: dict[str, object]) -> Iterator[str]:
    """Yields the name of each attribute that was replaced, and of each method that was added."""
    now = dict(vars(owner))
    if len(now) == len(before) and all(map(operator.is_, now.values(), before.values())):
        return
    for name, value in now.items():
        if before.get(name, value) is not value:
            setattr(owner, name, before[name])
            yield f"{owner.__name__}.{name}"
        elif name not in before and isinstance(owner, type) and inspect.isfunction(value):
            delattr(owner, name)
            yield f"{owner.__name__}.{name}"


@contextmanager
def patches_refused(module: str) -> Iterator[None]:
    """Undoes whatever the body patches, and then raises."""
    import_module("torch._dynamo")  # which wraps some of torch's own functions when a library first imports it
    before = [(owner, dict(vars(owner))) for owner in _namespaces()]
    try:
        yield
    finally:
        patched = [name for owner, attributes in before for name in _undo_patches(owner, attributes)]
    if patched:
        raise VariantError(
            f"ffn.module={module} patches {patched[0]}. Write the change as a part of your own, with register_ffn, "
            "register_norm, register_attention or register_optimizer."
        )
