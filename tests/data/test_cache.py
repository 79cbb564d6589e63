import json
import os
import re
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from helpers import finish, run, start
from mini_transformer import load_config
from mini_transformer.data.cache import prepare
from mini_transformer.data.sources import all_sources


def corpus_of(*overrides):
    return prepare(load_config(["tokenizer=bytes", *overrides]))


def text_of(corpus, split):
    return corpus.tokenizer.decode(corpus.tokens(split).tolist(), skip_special_tokens=False)


def write_documents(path, texts):
    Path(path).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def test_whole_documents_are_held_out_from_all_over_whatever_the_seed():
    write_documents("a.jsonl", map(str, range(1000)))
    corpus = corpus_of("data.path=a.jsonl")
    train, val, test = (
        [int(n) for n in text_of(corpus, s).split("<|endoftext|>")[:-1]] for s in ("train", "val", "test")
    )
    assert sorted(train + val + test) == list(range(1000))
    assert 48 <= len(val) <= 52 and min(val) < 50 and max(val) > 950
    assert corpus_of("data.path=a.jsonl", "seed=5").path == corpus.path


@pytest.mark.parametrize("count", [3, 12, 400])
@pytest.mark.parametrize(
    "order", [lambda texts: texts * 2, lambda texts: sorted(texts * 2), lambda texts: texts + texts[-2:]]
)
def test_exact_copies_stay_in_one_split(count, order):
    """Every word is in one document only, so that a leak shows even where a document is cut."""
    texts = order([" ".join(f"<{number}.{word}>" for word in range(50)) for number in range(count)])
    write_documents("a.jsonl", texts)
    corpus = corpus_of("data.path=a.jsonl")
    train, val, test = (set(re.findall(r"<[\d.]+>", text_of(corpus, split))) for split in ("train", "val", "test"))
    assert val and test and not train & (val | test) and not val & test and not corpus.meta["leaked_documents"]
    assert sum(corpus.meta["tokens"].values()) == sum(len(text) + 1 for text in texts)


def test_one_document_is_split_at_its_tail_as_nanogpt_does(text_file):
    text = text_file.read_text()
    corpus = corpus_of(f"data.path={text_file}", "tokenizer=char", "data.val_fraction=0.1", "data.test_fraction=0")
    assert (text_of(corpus, "train"), text_of(corpus, "val")) == (
        text[: int(0.9 * len(text))],
        text[int(0.9 * len(text)) :],
    )
    assert corpus.meta["vocab_size"] == len(set(text))


def test_own_held_out_files_and_the_warning_for_leaks(capsys):
    write_documents("train.jsonl", ["one", "two", "three"])
    write_documents("val.jsonl", ["two", "four"])
    Path("test.txt").write_text("five")
    corpus = corpus_of("data.path=train.jsonl", "data.val_path=val.jsonl", "data.test_path=test.txt")
    assert [text_of(corpus, s).replace("<|endoftext|>", ".") for s in ("train", "val", "test")] == [
        *("one.two.three.", "two.four.", "five.")
    ]
    assert "also occur in the training split: 1." in capsys.readouterr().out


def test_bpe_learns_from_the_training_split_only_and_loses_nothing(text_file):
    held_out = "zzzzzzzz 世界 😀 <|endoftext|> " * 500
    Path("val.txt").write_text(held_out)
    corpus = corpus_of(f"data.path={text_file}", "data.val_path=val.txt", "tokenizer=bpe", "tokenizer.vocab_size=300")
    assert "zz" not in corpus.tokenizer.get_vocab() and "Ġthe" in corpus.tokenizer.get_vocab()
    assert corpus.tokenizer.decode(corpus.tokens("val").tolist()) == held_out
    assert corpus.sizes("val").sum() == len(held_out.encode())
    whole = corpus.tokenizer.encode(text_file.read_text()).ids  # as if it had not been read in pieces
    assert corpus.tokens("train")[:15_000].tolist() == whole[:15_000]


def test_a_pretrained_tokenizer_with_ids_past_16_bits():
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(70_000)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(4)
    tokenizer.save("tokenizer.json")
    Path("a.txt").write_text("w69999 w5 " * 100)
    corpus = corpus_of("data.path=a.txt", "tokenizer=pretrained", "tokenizer.name=tokenizer.json")
    assert corpus.tokens("train")[:100].tolist() == [69_999, 5] * 50


def test_the_key_is_the_content_and_a_damaged_cache_is_rebuilt():
    Path("a.txt").write_text("a" * 200)
    first, stat = corpus_of("data.path=a.txt"), Path("a.txt").stat()
    Path("copy.txt").write_text("a" * 200)
    assert corpus_of("data.path=copy.txt").path == first.path
    Path("a.txt").write_text("b" * 200)
    os.utime("a.txt", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert text_of(corpus_of("data.path=a.txt"), "val") == "b" * 10
    for name, old, new in (
        ("train.bin", b"A", b"B"),
        ("meta.json", b'"<u2"', b'"<u4"'),
        ("tokenizer.json", b'"a"', b'"aa"'),
    ):
        content = (first.path / name).read_bytes()
        assert old in content
        (first.path / name).write_bytes(content.replace(old, new))
        assert text_of(corpus_of("data.path=copy.txt"), "train") == "a" * 180


def test_several_processes_build_one_cache_once(text_file):
    Path("big.txt").write_text(text_file.read_text() * 10)
    processes = [start("prepare", "data.path=big.txt", "data.cache_dir=cache", "tokenizer=bytes") for _ in range(3)]
    assert sum("Preparing" in finish(process) for process in processes) == 1


def test_a_report_says_how_many_held_out_documents_were_trained_on(make, cli):
    write_documents("a.jsonl", [f"document {number} " * 9 for number in range(200)])
    write_documents("test.jsonl", [f"document {number} " * 9 for number in (0, 1, 500)])
    stored = run(make("data.path=a.jsonl", "data.test_path=test.jsonl", "train.steps=1"))
    assert "also occur in the training split: 2" in cli("report", stored.path)[1]


def write_hub_dataset(rows):
    Path("hub").mkdir()
    for split, texts in rows.items():
        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), f"hub/{split}.parquet", row_group_size=500)


def test_a_hub_dataset_of_lines_keeps_its_own_splits():
    write_hub_dataset({"train": [" = A = \n", "", "b\n"], "validation": ["c\n", "d\n"], "test": ["", "e\n"]})
    corpus = corpus_of("data=wikitext2", "data.hub=hub", "data.subset=null")
    texts = [text_of(corpus, split).removesuffix("<|endoftext|>") for split in ("train", "val", "test")]
    assert texts == [" = A = \nb\n", "c\nd\n", "e\n"]


@pytest.mark.slow
def test_a_capped_hub_stream_stops_early_and_exits():
    write_hub_dataset({"train": [f"document number {i}" for i in range(100_000)]})
    out = finish(start("prepare", "data.hub=hub", "data.max_tokens=5000", "tokenizer=bytes"))
    assert "Tokens: 5,000 train" in out and "Documents: 100,000" not in out


def test_the_built_in_corpus_is_the_library_without_its_tests():
    source = all_sources(load_config().data, Path())["train"]
    texts = ["".join(document) for document in source.open()["train"]]
    assert sum(map(len, texts)) == pytest.approx(9e6, rel=0.25)
    assert Path(json.decoder.__file__).read_text("utf-8") in texts
    assert not any("class TestDecode" in text or "def pytest_" in text for text in texts)
