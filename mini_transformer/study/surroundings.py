"""All that another trainer may depend on, as a listing that is quick to take. A change in it calls for a proof."""

import itertools
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlparse

from mini_transformer.storage.reports import MANIFEST, REPORT_FILES
from mini_transformer.study.stored import COPIES, STUDY_FILE

Listing = dict[str, object]  # by file, its size and times; by environment variable, its value
PROVED = ".proved.json"
MAX_FILES = 50_000
SOURCE_SUFFIXES = (".py", ".sh", ".bash", ".yaml", ".yml", ".toml", ".gin", ".ini", ".cfg", ".jl", ".r", ".lua", ".js")
OF_A_STUDY = {PROVED, MANIFEST, STUDY_FILE, COPIES, *REPORT_FILES}
OF_A_STUDY |= {"study.json", ".lock", "runs", "earlier", "logs", "figures"}
CACHES = re.compile(r"__pycache__|\.(git|hg|ipynb_checkpoints|\w*cache)")
OF_A_LOGIN = re.compile(
    r"_|SHLVL|OLDPWD|PWD|LINES|COLUMNS|DISPLAY|WINDOWID|STY|GPG_TTY|(SSH|XDG|TERM|TMUX|DBUS|SLURM|VSCODE|PYTEST).*"
)


def surroundings(commands: list[list[str]], cwd: str) -> Listing:
    """The files in the working folder, beside what the commands name, and on the paths of programs and modules."""
    named = {path for words in commands for word in words for path in _named(word, cwd)}
    named |= {path for script in filter(_is_script, named) for path in _named(script.read_text("latin-1"), cwd, False)}
    programs = {Path(folder) for folder in os.get_exec_path()}
    packages = {
        folder
        for bin_folder in programs | {path.parent for path in named}
        for folder in bin_folder.parent.glob("lib/python*/*-packages")
    }
    trees = {Path(cwd), *(path.parent if path.suffix.lower() in SOURCE_SUFFIXES else path for path in named)}
    trees |= {Path(cwd, folder) for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep)}
    trees |= set(_editable(packages))

    files = itertools.chain(
        filter(os.path.isfile, map(os.path.abspath, named)),
        (str(path) for folder in programs | packages for path in folder.glob("*") if path.name != "__pycache__"),
        (path for tree in {os.path.realpath(tree) for tree in trees} for path in _walk(tree)),
    )
    listing: Listing = {f"${name}": value for name, value in os.environ.items() if not OF_A_LOGIN.fullmatch(name)}
    own_output = [os.fstat(stream) for stream in (1, 2)]
    for path in files:
        with suppress(OSError):
            status = os.stat(path)
            if not any(os.path.samestat(status, stream) for stream in own_output):
                listing[path] = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if len(listing) > MAX_FILES:
            return listing | {"too many to tell": uuid.uuid4().hex}
    return listing


def edited(before: Listing, after: Listing) -> list[str]:
    """The code and configs that have changed. Any other file that changes during a study is taken for its output."""
    changed = [path for path in before if before[path] != after.get(path)]
    return [path for path in changed if path.lower().endswith(SOURCE_SUFFIXES) or os.access(path, os.X_OK)]


def _named(text: str, cwd: str, with_programs: bool = True) -> Iterator[Path]:
    """Every word that is a path, even inside the argument of `bash -c`."""
    quoted = re.findall(r"""["']([^"'\n]+)["']""", text)
    for word in {text, text.partition("=")[2], *quoted, *re.findall(r"""[^\s"'=:,;|&<>()!`]+""", text)}:
        if re.search(r"\w|\.\.", word):
            path = os.path.join(cwd, os.path.expanduser(os.path.expandvars(word)))
            if found := path if os.path.exists(path) else with_programs and shutil.which(word):
                yield Path(found)


def _is_script(path: Path) -> bool:
    if not path.is_file() or not os.access(path, os.R_OK) or path.suffix == ".py":
        return False
    with path.open("rb") as file:
        return path.suffix in (".sh", ".bash") or file.read(2) == b"#!"


def _editable(packages: set[Path]) -> Iterator[Path]:
    """The folders that were installed with `pip install -e`."""
    for record in (record for folder in packages for record in folder.glob("*.dist-info/direct_url.json")):
        with suppress(OSError, ValueError):
            if (origin := json.loads(record.read_bytes())).get("dir_info", {}).get("editable"):
                yield Path(unquote(urlparse(origin["url"]).path))


def _walk(tree: str) -> Iterator[str]:
    """Without caches, virtual environments and what studies write."""
    visited = set()
    for folder, folders, files in os.walk(tree, followlinks=True):
        if os.path.realpath(folder) in visited or ("pyvenv.cfg" in files and folder != tree):
            folders.clear()
            continue
        visited.add(os.path.realpath(folder))
        skipped = OF_A_STUDY if {PROVED, MANIFEST} & set(files) else set()
        folders[:] = sorted(name for name in set(folders) - skipped if not CACHES.fullmatch(name))
        yield from (os.path.join(folder, name) for name in files if name not in skipped)
