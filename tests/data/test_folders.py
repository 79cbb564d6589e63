"""Which of a folder's files are the text."""

from pathlib import Path

import pytest

from helpers import run, shared
from mini_transformer import InputError, load_config
from mini_transformer.data.cache import prepare
from mini_transformer.data.folders import find_files


def found(*names, path="texts"):
    for name in names:
        Path("texts", name).parent.mkdir(parents=True, exist_ok=True)
        Path("texts", name).write_text("some text\n")
    return {split: [file.name for file in files] for split, files in find_files("data.path", path)[0].items()}


@pytest.mark.parametrize(
    "pattern", ["{}.txt", "wiki.{}.raw", "{}/0.jsonl", "data/{}-00000-of-00001.parquet", "Stories-{}.txt"]
)
def test_a_folders_own_splits(pattern):
    names = {
        split: pattern.format(name) for split, name in {"train": "train", "val": "validation", "test": "Test"}.items()
    }
    assert found("README.md", *names.values()) == {split: [Path(name).name] for split, name in names.items()}


def test_a_word_in_a_title_is_no_split():
    books = ["emma.txt", "the-great-train-robbery.txt", "the-turing-test.txt"]
    assert found(*books) == {"train": books}


def test_code_with_a_readme_is_refused_with_a_glob_that_works():
    with pytest.raises(InputError, match=r"'texts/\*\*/\*\.py'"):
        found("README.md", "pkg/a.py", "pkg/b.py")
    assert found(path="texts/**/*.py") == {"train": ["a.py", "b.py"]}


def test_a_folder_of_token_ids_is_refused_by_name():
    with pytest.raises(InputError, match="token ids"):
        found("README.md", "train.bin", "val.bin")


def test_a_linked_folder_is_read_once():
    Path("elsewhere").mkdir()
    Path("elsewhere/b.txt").write_text("more")
    found("a.txt")
    Path("texts/link").symlink_to("../elsewhere")
    Path("elsewhere/back").symlink_to("../texts")
    assert found() == {"train": ["a.txt", "b.txt"]}


@pytest.mark.parametrize("path", [".", "**/*"])
def test_our_own_output_is_not_text(make, text_file, path, cli):
    Path("a.txt").write_text(text_file.read_text())
    settings = f"data.path={path}", "train.steps=1", "data.cache_dir=cache"
    first = run(make(*settings))
    assert run(make(*settings, "run_dir=.")).inputs == first.inputs and run(make(*settings)).path == first.path


@pytest.mark.parametrize(
    ("name", "documents"),
    [
        ("own_splits", 3),
        ("quotes.tsv", 200),
        *((name, 100) for name in ("stories.txt", "shards", "data.arrow", "chat.jsonl")),
    ],
)
def test_the_shared_cases(name, documents):
    assert (
        prepare(load_config(["tokenizer=bytes", f"data.path={shared(f'cases/{name}')}"])).meta["documents"] == documents
    )


@pytest.mark.parametrize(
    ("train", "val", "test"),
    [
        ("train.jsonl", "val.jsonl", "eval.jsonl"),
        ("train.jsonl", "eval.jsonl", "test.jsonl"),
        ("training.txt", "validation.txt", "Testing.TXT"),
        ("a.txt b.txt", "held-out.txt", ""),
        ("extra.txt train.en.txt", "val_2023.txt", "test.en.txt"),
        ("news.txt", "news.dev.txt", "NewsTest.txt"),
        ("corpus.txt", "devset.txt", "test-00001-of-00002.txt"),
        ("train_test_split/train.txt", "", "train_test_split/test.txt"),
        ("eval/train.txt", "eval/valid.txt", ""),
        ("train/the-turing-test.txt", "holdout/the-train.txt", ""),
    ],
)
def test_a_file_with_a_held_out_name_is_held_out(train, val, test):
    given = {"train": train.split(), "val": val.split(), "test": test.split()}
    expected = {split: [Path(name).name for name in names] for split, names in given.items() if names}
    assert found(*sum(given.values(), [])) == expected


def test_programs_name_no_splits():
    assert found("eval.py", "model.py", "test_model.py", "train.py", path="texts/*.py").keys() == {"train"}


def test_held_out_files_alone_are_no_training_text():
    with pytest.raises(InputError, match="Name the file to train on"):
        found("test.txt", "val.txt")
    assert found(path="texts/test*") == {"train": ["test.txt"]}


@pytest.mark.parametrize(("name", "is_given"), [("wiki_test.txt", False), ("wiki_test.txt", True), ("spare.txt", True)])
def test_a_file_that_may_be_held_out_is_not_trained_on(name, is_given, capsys):
    found("books.txt", name)
    Path("texts/books.txt").write_text("x" * 100)
    corpus = prepare(load_config(["tokenizer=bytes", "data.path=texts", *[f"data.test_path=texts/{name}"] * is_given]))
    assert set(corpus.tokenizer.decode(corpus.tokens("train").tolist())) == {"x"}
    assert ("data.test_path" in capsys.readouterr().out) != is_given
