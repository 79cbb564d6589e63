"""Where text comes from: files, the standard library, or `datasets`, which no other file imports."""

import os
import re
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from mini_transformer.config.schema import DataConfig
from mini_transformer.console import warn
from mini_transformer.data.documents import Document, from_records, has_columns, read_documents
from mini_transformer.data.folders import UNCLEAR, find_files, walk
from mini_transformer.data.text import suffix
from mini_transformer.errors import InputError, first_line
from mini_transformer.storage.files import file_hash

Splits = dict[str, Iterable[Document]]
SPLIT_NAMES = {"train": "train", "validation": "val", "valid": "val", "val": "val", "dev": "val", "test": "test"}
NOT_LIBRARY = {"test", "tests", "idle_test", "site-packages", "dist-packages", "__pycache__"}
GENERATED = {"encodings", "pydoc_data"}  # machine-written tables, which would be a fifth of the text


def why_not(error: BaseException) -> str:
    """The client wraps the Hub's answer in errors of its own."""
    cause: BaseException | None = error
    while cause:
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (401, 403):
            return (
                f"the Hub refused access ({status}). Check the id. If it is private or gated, "
                "accept its terms and run `hf auth login`"
            )
        if status == 404:
            return "the Hub has no such id, revision or file (404)"
        cause = cause.__cause__
    return f"the Hub is out of reach ({first_line(error)})"


def dataset_commit(name: str, revision: str | None, note: Path) -> str:
    """`note` holds the commit whose tokens are cached, if there is one, for when the Hub does not answer."""
    from huggingface_hub import HfApi

    if revision and re.fullmatch("[0-9a-f]{40}", revision):
        return revision
    try:
        return str(HfApi().dataset_info(name, revision=revision, timeout=10).sha)
    except Exception as error:
        if not note.exists():
            raise InputError(
                f"Cannot read the dataset {name}: {why_not(error)}. A Hub dataset needs the network once: "
                "run `prepare` with the same data.cache_dir where there is one, or use data.path."
            ) from None
        warn(f"{name} stays at the revision last prepared, since {why_not(error)}.")
        return note.read_text()


@dataclass
class Source:
    name: str
    content: object  # changes whenever the text does
    open: Callable[[], Splits]  # always has "train"
    files: dict[str, list[Path]] = field(default_factory=dict)  # by split
    skipped_files: list[Path] = field(default_factory=list)
    commit: str | None = None  # of a Hub dataset
    is_plain_text: bool = False  # it has no columns


def all_sources(config: DataConfig, note: Path) -> dict[str, Source]:
    """The source of the training text, and of each split that has its own. `note` keeps a Hub dataset's commit."""
    paths = {"val": config.val_path, "test": config.test_path}
    own = {split: local_source(f"data.{split}_path", path, config) for split, path in paths.items() if path}
    taken = {file.resolve() for split, one in own.items() for file in one.files.get(split, one.files.get("train", []))}
    return {"train": _training_source(config, note, taken), **own}


def _training_source(config: DataConfig, note: Path, taken: Set[Path]) -> Source:
    if config.path:
        return local_source("data.path", config.path, config, taken)
    if config.hub:
        return _hub_source(config.hub, config, note)
    root = Path(sysconfig.get_path("stdlib"))
    files = [path for path in walk(root, lambda folder: folder.name in NOT_LIBRARY | GENERATED) if path.suffix == ".py"]
    files = [path for path in files if not path.name.startswith("_sysconfigdata") and "config-" not in path.parent.name]
    return _file_source("the Python standard library", {"train": files}, DataConfig())


def local_source(key: str, text: str, config: DataConfig, taken: Set[Path] = frozenset()) -> Source:
    """`taken` are files that another key holds out. A folder goes without them, unless it has no other text."""
    path = Path(os.path.expanduser(text))
    if any(os.path.isfile(path / marker) for marker in ("dataset_dict.json", "dataset_info.json")):
        return Source(text, _hashes(walk(path)), partial(_open_saved, path, config))
    if os.path.isfile(path):
        return _file_source(text, {"train": [path]}, config)
    splits, skipped = find_files(key, text)
    free = {split: [file for file in files if file.resolve() not in taken] for split, files in splits.items()}
    if free["train"]:
        splits = {split: files for split, files in free.items() if files}
    if unclear := splits.pop(UNCLEAR, None):
        warn(
            f"Files left out, since their names suggest that they are held out: {len(unclear):,}, such as "
            f"{unclear[0]}. Give such a file as data.val_path or data.test_path, or rename it to train on it."
        )
    source = _file_source(text, splits, config)
    source.skipped_files = skipped
    return source


def _hashes(files: list[Path]) -> list[tuple[str, str]]:
    hashes = []
    for path in files:
        try:
            hashes.append((suffix(path), file_hash(path)))
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check it, or leave it out.") from None
    return hashes


def _file_source(name: str, splits: dict[str, list[Path]], config: DataConfig) -> Source:
    def documents(files: list[Path]) -> Iterator[Document]:
        for path in files:
            yield from read_documents(path, config)

    hashes = {split: _hashes(files) for split, files in splits.items()}
    if len(splits) > 1:
        listing = "; ".join(f"{split}: {_listed(files)}" for split, files in splits.items())
        name += f" with its own splits ({listing})"
    content = hashes if len(splits) > 1 else hashes["train"]
    source = Source(name, content, lambda: {split: documents(files) for split, files in splits.items()}, splits)
    source.is_plain_text = not any(has_columns(file) for files in splits.values() for file in files)
    return source


def _listed(files: list[Path]) -> str:
    return files[0].name if len(files) == 1 else f"{len(files):,} files"


@contextmanager
def _reading(name: object) -> Iterator[None]:
    """`datasets` and the Hub client raise many kinds of error. All are the user's to act on."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Cannot read the dataset {name}: {first_line(error)}. Check its name and data.subset. A Hub dataset needs "
            "the network once: run `prepare` with the same data.cache_dir where there is one, or use data.path."
        ) from None


def _splits(dataset: Any, name: object, config: DataConfig) -> Splits:
    def documents(split: str, rows: Any) -> Iterator[Document]:
        with _reading(name):
            records = ((f"{split} row {number}", row) for number, row in enumerate(rows, 1))
            yield from from_records(records, config, name)

    given = dataset if isinstance(dataset, dict) else {"train": dataset}
    if "train" not in given:
        raise InputError(f"The dataset {name} has no train split, only: {', '.join(given)}. Choose another.")
    return {SPLIT_NAMES[split]: documents(split, rows) for split, rows in given.items() if split in SPLIT_NAMES}


def _open_saved(path: Path, config: DataConfig) -> Splits:
    import datasets

    with _reading(path):
        return _splits(datasets.load_from_disk(str(path)), path, config)


def _hub_source(name: str, config: DataConfig, note: Path) -> Source:
    folder = Path(name).expanduser()
    revision = None if folder.is_dir() else dataset_commit(name, config.revision, note)

    def stream() -> Splits:
        import datasets

        with _reading(name):
            where = name if revision else str(folder)
            dataset = datasets.load_dataset(where, config.subset, revision=revision, streaming=True)
            return _splits(dataset, name, config)

    if revision:
        return Source(name, [name, revision], stream, commit=revision)
    files = walk(folder)
    return Source(name, [_hashes(files), [file.name for file in files]], stream)
