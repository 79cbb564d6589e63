"""Finding the user's own source files, and importing them from a snapshot instead of from disk."""

import ast
import importlib.util
import linecache
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

import torch

from mini_transformer.errors import first_line
from mini_transformer.storage.code import Code

FOLDER = "ffn_module"  # the package that a .py file and its siblings appear in
LIBRARIES = tuple(
    str(path) + os.sep
    for path in (sysconfig.get_path("stdlib"), Path(__file__).parents[1], Path(torch.__file__).parent)
)


def is_users(file: str) -> bool:
    """Not part of Python, of an installed package, or of this one."""
    return not file.startswith((*LIBRARIES, "<frozen", "<eval")) and not re.search(r"(site|dist)-packages", file)


def import_name(code: Code) -> str:
    """Of the module that ffn.module names."""
    assert code.module
    return f"{FOLDER}.{Path(code.entry).stem}" if code.module.endswith(".py") else code.module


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


def _root_of(top: str, beside: Path | None, installed_too: bool) -> Path | None:
    """The folder that the top-level module `top` is in, if it is the user's."""
    if top in sys.stdlib_module_names or top in ("__main__", "mini_transformer", ""):
        return None
    found = (finder.find_spec(top, None) for finder in sys.meta_path if finder is not IMPORTER)
    spec = next(filter(None, found), None)
    homes = [*(spec.submodule_search_locations or [spec.origin or ""])] if spec else []
    if homes and not is_users(homes[0]) and not installed_too:
        return None
    if beside and ((beside / f"{top}.py").is_file() or (beside / top).is_dir()):
        return beside
    return Path(homes[0]).absolute().parent if homes else None


class Sources:
    """Source files with all of the user's own that they import, wherever in the file the import stands."""

    def __init__(self, beside: Path | None) -> None:
        self.beside = beside
        self.files: dict[str, bytes] = {}
        self.places: dict[str, str] = {}

    def add_module(self, name: str, root: Path | None = None, installed_too: bool = False) -> str | None:
        """Adds a module and its parents. Returns its file's key, if it has one."""
        parts, key = name.split("."), None
        root = root or _root_of(parts[0], self.beside, installed_too)
        if root is None:
            return None
        for depth in range(1, len(parts) + 1):
            stem = "/".join(parts[:depth])
            key = next((key for key in (f"{stem}/__init__.py", f"{stem}.py") if (root / key).is_file()), None)
            if key:
                self.add_file(key, root / key, root)
        return key

    def add_file(self, key: str, path: Path, root: Path) -> None:
        if key in self.files:
            return
        self.files[key], self.places[key] = path.read_bytes(), str(path)
        package = key.split("/")[:-1]
        for node in ast.walk(ast.parse(self.files[key], path)):
            if isinstance(node, ast.Import):
                names, relative = [alias.name for alias in node.names], False
            elif isinstance(node, ast.ImportFrom):
                start = package[: len(package) + 1 - node.level] if node.level else []
                base, relative = [*start, *filter(None, [node.module])], node.level > 0
                names = [".".join([*base, alias.name]) for alias in node.names]  # each may be a module
            else:
                continue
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
        for name in [*self.served, *filter(self._key, list(sys.modules))]:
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
