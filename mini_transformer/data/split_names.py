"""The split to which each of a folder's files belongs, going by its name."""

import re
from pathlib import Path

from mini_transformer.errors import InputError

SPELLINGS = {
    "train": "train|training",
    "val": "val|valid|validate|validation|dev|development",
    "test": "test|testing",
    "held": "eval|evaluation|heldout|holdout",  # the validation split, or the test split if there is one already
}
UNCLEAR = "unclear"  # in place of a split, for a file that may be held out
FILLERS = {"set", "data", "split", "part", "shard"}
TITLE_WORDS = {"the", "a", "an", "of", "and", "to", "in", "on", "for", "with"}
PROGRAMS = (".py", ".ipynb", ".sh", ".js", ".ts", ".c", ".h", ".cpp", ".go", ".rs", ".java")


def own_splits(files: list[Path], root: Path, is_for_training: bool, only_if_all_named: bool) -> dict[str, list[Path]]:
    """Returns the files of each split, or nothing if they are all one text."""
    names = {file: _names(file.relative_to(root)) for file in files}
    unmarked = {words for parts in names.values() for words in parts if not _marked(words)}
    named = {file: _stated(parts, unmarked) for file, parts in names.items()}
    hinted = {file: named[file] or _marked(sum(parts, ())) for file, parts in names.items()}
    is_code = any(file.suffix in PROGRAMS for file in files)
    if all(hinted.values()):  # as in wiki.train.raw and wiki.valid.raw
        named = hinted
    elif not only_if_all_named and ("train" in named.values() or (is_for_training and not is_code)):
        for file in files:
            may_be_held_out = any(
                _marked(words) not in (None, "train") and not _is_title(words) for words in names[file]
            )
            named[file] = named[file] or (UNCLEAR if may_be_held_out else "train")
    else:
        return {}

    kinds = set(named.values())
    if len(kinds) > 1 and "train" not in kinds and is_for_training:
        raise InputError(f"Every file in {root} has the name of a held-out split. Name the file to train on.")
    if len(kinds) == 1 or "train" not in kinds:
        return {}
    held_as = "test" if "val" in kinds else "val"
    splits = {
        split: [file for file in files if split == (held_as if named[file] == "held" else named[file])]
        for split in ("train", "val", "test", UNCLEAR)
    }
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
    for word in reversed(words):
        for split, spellings in SPELLINGS.items():
            if re.fullmatch(f"({spellings})({'|'.join(FILLERS)})?", word):
                return split
    return None


def _stated(parts: list[tuple[str, ...]], unmarked: set[tuple[str, ...]]) -> str | None:
    """The innermost name that is a split's alone, as in test_1.txt, or beside another file's: news, news_test."""
    for words in reversed(parts):
        others = tuple(word for word in words if not _marked((word,)))
        if others != words and (not others or others in unmarked):
            return _marked(words)
    return None


def _is_title(words: tuple[str, ...]) -> bool:
    return len(words) > 2 and not TITLE_WORDS.isdisjoint(words)
