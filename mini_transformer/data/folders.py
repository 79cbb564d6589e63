"""Which files of a folder or a glob are the text, and to which split each belongs."""

import glob
import mimetypes
import os
import re
from collections import Counter
from collections.abc import Callable
from functools import cache
from pathlib import Path

from mini_transformer.data.documents import READERS
from mini_transformer.data.text import binary_kind, suffix
from mini_transformer.errors import InputError
from mini_transformer.storage.folder import OWN_FILES, REPORT_TABLES

OUR_MARKS = ("run.json", "study.json", ".report.json", "multirun.yaml", "pyvenv.cfg")
OUTPUT_SIGNS = (  # files that, together, show a folder to hold no text of the user's
    *((mark,) for mark in OUR_MARKS),
    ("meta.json", "train.bin"),
    ("model.safetensors", "tokenizer.json"),
    ("report.html", "results.csv"),
)
NOTES = re.compile(r"(readme|licen[cs]e|notice|citation|dataset_infos?)(\.\w+)?", re.IGNORECASE)
PLAIN = (".txt", ".md")
FILLERS = ("set", "data", "split", "part", "shard")
SPLIT_WORD = re.compile(  # `held` is the validation split, or the test split if there is one already
    "(?:(?P<train>train|training)|(?P<val>val|valid|validate|validation|dev|development)|(?P<test>test|testing)"
    f"|(?P<held>eval|evaluation|heldout|holdout))(?:{'|'.join(FILLERS)})?"
)
UNCLEAR = "unclear"  # in place of a split, for a file that may be held out
TITLE_WORDS = {"the", "a", "an", "of", "and", "to", "in", "on", "for", "with"}
PROGRAMS = (".py", ".ipynb", ".sh", ".js", ".ts", ".c", ".h", ".cpp", ".go", ".rs", ".java")


def walk(root: Path, leave_out: Callable[[Path], bool] = lambda _: False, follow_links: bool = False) -> list[Path]:
    """The files under `root` that are not hidden, in an order that does not depend on the file system."""
    files, seen = [], set()
    for folder, inner, names in os.walk(root, followlinks=follow_links):
        if (real := os.path.realpath(folder)) in seen:  # a link to what has been read
            inner.clear()
            continue
        seen.add(real)
        inner[:] = sorted(name for name in inner if not name.startswith(".") and not leave_out(Path(folder, name)))
        files += [Path(folder, name) for name in names if not name.startswith(".")]
    return sorted(files)


def _is_output(folder: Path) -> bool:
    """A run, a study, a report, an exported model, a token cache or a virtual environment."""
    return any(all((folder / name).exists() for name in names) for names in OUTPUT_SIGNS)


def _without_our_own(files: list[Path], root: Path) -> list[Path]:
    """`root` itself may be where a run or a report was written, beside the text."""
    is_output = cache(_is_output)
    own = [*OWN_FILES, *REPORT_TABLES, *OUR_MARKS, "report.html", "earlier", "wandb", "logs"] if is_output(root) else []

    def is_ours(file: Path) -> bool:
        inside = file.relative_to(root)
        if any(Path(inside.parts[0]).match(name) for name in own):
            return True
        return any(is_output(root / folder) for folder in inside.parents[:-1])

    return [file for file in files if not is_ours(file)]


def find_files(key: str, text: str) -> tuple[dict[str, list[Path]], list[Path]]:
    """The files of each split, and those that are passed over."""
    path = Path(os.path.expanduser(text))
    root = next(folder for folder in (path, *path.parents, Path()) if os.path.isdir(folder))  # what exists is literal
    is_glob = root != path
    found = _expand(root, str(path.relative_to(root))) if is_glob else _files_in(root)
    if is_glob and not found:
        raise InputError(f"{key}={text}: no such file or folder, and no file matches it. Check the path.")
    found = _without_our_own(found, root)
    asked = [file for file in found if suffix(file) in READERS or (is_glob and file.suffix == path.suffix != "")]
    content = [file for file in found if not NOTES.fullmatch(file.name) and _may_be_text(file)]
    asked_content = sorted(set(asked) & set(content))
    splits = _own_splits(asked_content or content, root, key == "data.path", only_if_all_named=not asked_content)
    if not splits:
        has_records = any(suffix(file) not in PLAIN for file in asked_content)  # a README beside those is not data
        splits = {"train": [file for file in asked if not (has_records and NOTES.fullmatch(file.name))]}
    read = {file for files in splits.values() for file in files}
    _require_most_is_read(f"{key}={text}", root, read, [file for file in content if file not in read], found)
    return splits, sorted(set(found) - read)


def _expand(root: Path, pattern: str) -> list[Path]:
    files = set()
    for name in glob.glob(pattern, root_dir=root, recursive=True):
        match = root / name
        files.update(_files_in(match) if match.is_dir() else [match])
    return sorted(files)


def _files_in(folder: Path) -> list[Path]:
    return walk(folder, leave_out=_is_output, follow_links=True)


def _may_be_text(file: Path) -> bool:
    media = (mimetypes.guess_type(file.name)[0] or "").startswith(("image/", "audio/", "video/", "font/"))
    return file.suffix == ".ts" or not (media or binary_kind(file) or file.suffix in (".pyc", ".so", ".lock"))


def _own_splits(files: list[Path], root: Path, is_for_training: bool, only_if_all_named: bool) -> dict[str, list[Path]]:
    """Returns the files of each split, going by their names, or nothing if they are all one text."""
    names = {file: _names(file.relative_to(root)) for file in files}
    named = {file: _marked(sum(parts, ())) for file, parts in names.items()}
    all_named = all(named.values())  # as in wiki.train.raw and wiki.valid.raw
    unmarked = {words for parts in names.values() for words in parts if not _marked(words)}
    stated = {file: _stated(parts, unmarked) for file, parts in names.items()}
    may_have_splits = "train" in stated.values() or (is_for_training and not any(f.suffix in PROGRAMS for f in files))
    if not all_named and (only_if_all_named or not may_have_splits):
        return {}
    for file, parts in names.items():
        unstated = UNCLEAR if any(map(_suggests_held_out, parts)) else "train"
        named[file] = stated[file] or (named[file] if all_named else unstated)

    kinds = set(named.values())
    if len(kinds) > 1 and "train" not in kinds and is_for_training:
        raise InputError(f"Every file in {root} has the name of a held-out split. Name the file to train on.")
    if len(kinds) == 1 or "train" not in kinds:
        return {}
    splits: dict[str, list[Path]] = {split: [] for split in ("train", "val", "test", UNCLEAR)}
    for file, kind in named.items():
        splits[("test" if "val" in kinds else "val") if kind == "held" else str(kind)].append(file)
    return {split: its_files for split, its_files in splits.items() if its_files}


def _names(path: Path) -> list[tuple[str, ...]]:
    """The words of each folder on the way, and of the file with and without suffixes. eval.py names no split."""
    of_file = [] if path.suffix in PROGRAMS else [path.name, path.name.partition(".")[0]]
    return [_words(name) for name in (*path.parent.parts, *of_file)]


def _words(name: str) -> tuple[str, ...]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|\d-of-\d", " ", name).lower()
    joined = re.sub(r"(held|hold)[\W_]out", r"\1out", spaced)
    return tuple(word for word in re.findall(r"[^\W\d_]+", joined) if word not in FILLERS)


def _marked(words: tuple[str, ...]) -> str | None:
    """The split of the last word that names one."""
    return next((match.lastgroup for match in map(SPLIT_WORD.fullmatch, reversed(words)) if match), None)


def _stated(parts: list[tuple[str, ...]], unmarked: set[tuple[str, ...]]) -> str | None:
    """The innermost name that is a split's alone, as in test_1.txt, or beside another file's: news, news_test."""
    for words in reversed(parts):
        others = tuple(word for word in words if not _marked((word,)))
        if others != words and (not others or others in unmarked):
            return _marked(words)
    return None


def _suggests_held_out(words: tuple[str, ...]) -> bool:
    is_a_title = len(words) > 2 and not TITLE_WORDS.isdisjoint(words)
    return _marked(words) not in (None, "train") and not is_a_title


def _require_most_is_read(where: str, root: Path, read: set[Path], unread: list[Path], found: list[Path]) -> None:
    sizes = Counter[str]()
    for file in filter(Path.is_file, unread):
        sizes[file.suffix] += file.stat().st_size
    size_read = sum(file.stat().st_size for file in read if file.is_file() and not NOTES.fullmatch(file.name))
    if sizes.total() > size_read:
        kind = sizes.most_common(1)[0][0]
        raise InputError(
            f"{where} is mostly {kind or 'unsuffixed'} files, which are read only when asked for. "
            f"Give a glob, such as '{root / '**' / f'*{kind}'}', or one for the files that you want."
        )
    if not size_read and (binary := next(filter(None, map(binary_kind, found)), None)):
        raise binary
    if not read:
        raise InputError(f"{where} holds no {', '.join(READERS)} file. Check the path.")
