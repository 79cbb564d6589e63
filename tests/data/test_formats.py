"""Files as people save them give the tokens of the clean file, or one message."""

import csv
import gzip
import io
import json
import random
import re
from pathlib import Path

import datasets
import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest

from helpers import shared
from mini_transformer import InputError, load_config
from mini_transformer.config.schema import DataConfig
from mini_transformer.data import documents as formats
from mini_transformer.data import text as text_reading
from mini_transformer.data.cache import prepare

TEXTS = ["NA", "007", "null", 'a "quoted", part; é 世界', "two\nlines", "=1+1", "1.50", " padded ", "long " * 40_000]
TEXTS += [f"document {i}" for i in range(40)]


def meta(path, *overrides):
    return prepare(load_config([f"data.path={path}", "tokenizer=bytes", *overrides])).meta


def as_csv(header="id,text", delimiter=",", rows=TEXTS, **options):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n", **options).writerows(enumerate(rows))
    return f"{header}\n{out.getvalue()}".encode()


def as_jsonl(key="text", rows=TEXTS):
    return "".join(json.dumps({"id": i, key: text}) + "\n" for i, text in enumerate(rows)).encode()


def as_parquet(rows=TEXTS):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"n": range(len(rows)), "Text": rows}), out, row_group_size=7)
    return out.getvalue()


def as_arrow(new):
    out, table = io.BytesIO(), pyarrow.table({"text": TEXTS})
    with new(out, table.schema) as writer:
        writer.write_table(table, 7)
    return out.getvalue()


def windows(content):
    return b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n")


SAVED = {
    "plain.csv": as_csv(),
    "windows.CSV": windows(as_csv()),
    "header.csv": as_csv("Id, TEXT "),
    "semicolons.csv": as_csv("id;text", ";"),
    "quoted.csv": as_csv('"id","text"', quoting=csv.QUOTE_ALL),
    "spaced.csv": b"id, text\n" + re.sub(rb'(?m)^("\d+",)', rb"\1 ", as_csv("", quoting=csv.QUOTE_ALL)[1:]),
    "gaps.csv": b"\n,\n" + as_csv(rows=["", *TEXTS, None]) + b"\n,\n\n",
    "tabs.tsv": as_csv("id\ttext", "\t"),
    "packed.csv.gz": gzip.compress(as_csv()),
    "windows.JSONL": windows(as_jsonl(" Text")),
    "nulls.jsonl": as_jsonl(rows=[None, None, *TEXTS, ""]) + b"\n\n",
    "packed.jsonl.GZ": gzip.compress(as_jsonl()),
    "lines.json": as_jsonl(),
    "array.json": windows(json.dumps([{"text": text} for text in TEXTS], indent=2).encode()),
    "strings.json": json.dumps(TEXTS).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": [{"text": text} for text in TEXTS]}).encode(),
    "table.parquet": as_parquet([None, *TEXTS]),
    "table.parquet.gz": gzip.compress(as_parquet()),
    "packed.jsonl.zst": pyarrow.compress(as_jsonl(), "zstd", asbytes=True),
    "stream.arrow": as_arrow(pyarrow.ipc.new_stream),
    "file.arrow": as_arrow(pyarrow.ipc.new_file),
    "my tëxts, [v1] (final).jsonl": as_jsonl(),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    path = tmp_path_factory.mktemp("clean") / "clean.jsonl"
    path.write_bytes(as_jsonl())
    corpus = prepare(load_config([f"data.path={path}", "tokenizer=bytes"]))
    ids = [i for split in ("train", "val", "test") for i in corpus.tokens(split).tolist()]
    assert sorted(corpus.tokenizer.decode(ids, False).split("<|endoftext|>")) == sorted([*TEXTS, ""])
    return corpus.meta["fingerprint"]


@pytest.mark.parametrize("name", SAVED)
def test_gives_the_tokens_of_the_clean_file(clean, name):
    Path(name).write_bytes(SAVED[name])
    assert meta(name)["fingerprint"] == clean


def test_a_folder_a_glob_and_a_saved_dataset(clean, capsys):
    folder = Path("texts [1]")
    (folder / "inner").mkdir(parents=True)
    for i, text in enumerate(TEXTS):
        (folder / "inner" / f"{i:02}.{'MD' if i % 2 else 'txt'}").write_bytes(windows(text.encode()))
    (folder / "photo.png").write_bytes(b"\x89PNG\0")
    (folder / "empty.txt").write_text("\n")
    (folder / ".DS_Store").write_bytes(b"\0")
    assert meta(folder)["fingerprint"] == clean
    out = capsys.readouterr().out
    assert "files skipped: 1." in out and "other kinds skipped: 1 (photo.png)" in out
    assert meta(folder / "**" / "[0-9]*")["fingerprint"] == clean
    datasets.Dataset.from_dict({"text": [*TEXTS, None]}).save_to_disk("saved")
    assert meta("saved")["fingerprint"] == clean


def test_a_path_that_exists_is_no_glob():
    Path("a[1].txt").write_text("x" * 100)
    Path("a1.txt").write_text("y" * 500)
    assert sum(meta("a[1].txt")["tokens"].values()) == 100


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_another_encoding_is_refused_until_it_is_named(encoding):
    text = "first\nnaïve café\n" * 20
    Path("clean.txt").write_text(text, "utf-8")
    Path("other.txt").write_text(text, encoding)
    with pytest.raises(InputError, match=r"other.txt, line \d.*data.encoding"):
        meta("other.txt")
    assert meta("other.txt", f"data.encoding={encoding}")["fingerprint"] == meta("clean.txt")["fingerprint"]


BROKEN = {
    "title.csv": (b"1,a\n2,b\n3,c\n4,d\nid,text\n5,e\n", "line 5, below some rows"),
    "two headers.csv": (b"kind,body\ntext,a\ntext,b\n", "lines 2 and 3 could both"),
    "no header.csv": (b"a,It was the best of times and the worst\nb,Call me\n", "no header"),
    "absent.csv": (b"id,body\n1,a\n", "'id', 'body'.*data.column"),
    "twice.csv": (b"Text,TEXT\na,b\n", "ambiguous"),
    "ragged.csv": (b"id,text\n1,a\n2,b,c\n", "line 3 is broken"),
    "unclosed.csv": (b'id,text\n1,a\n2,"b\n3,c\n', "line 3 is broken"),
    "broken.jsonl": (b'{"text": "a"}\n{"text": \n', "line 2 is not valid JSON"),
    "fields.jsonl": (b'{"q": "a", "r": "b"}\n', "'q', 'r'.*data.column"),
    "chat.jsonl": (b'{"text": [{"role": "user"}]}\n', "line 1: found a list"),
    "cut.json": (b'[{"text": "a"},\n{"text": "b"}', "line 2 is not valid JSON"),
    "deep.json": (b'{"a":' * 100_000, "nested too deeply"),
    "binary.txt": (b"PK\x03\x04\0\0", "NUL byte"),
    "cut.txt.gz": (gzip.compress(b"text " * 1000)[:-12], "Cannot read"),
    "fake.parquet": (b"not parquet at all", "as Parquet"),
    "swallowed.tsv": (b'id\ttext\n1\t"a\n' + b"2\tb\n" * 20 + b'3\tc\td"\n', "line 2 is broken .a quote opens"),
    "train.bin": (b"\x0f\0\x21\0", "token ids.*Give the text"),
    "keys.jsonl": (b'{"content": "a"}\n{"text": "b"}\n', r"line 1 has its text under 'content'.*\[text,content\]"),
    "empty.txt": (b"", "Too little text"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_gets_a_message_that_names_the_file_and_the_place(name):
    Path(name).write_bytes(BROKEN[name][0])
    with pytest.raises(InputError, match=BROKEN[name][1]) as error:
        meta(name, "data.cache_dir=cache")
    assert name in str(error.value)
    assert not any(path.is_dir() for path in Path("cache").iterdir())


@pytest.mark.parametrize("name", ["plain.csv", "nulls.jsonl", "strings.json"])
def test_a_record_past_the_limit_is_refused(monkeypatch, name):
    monkeypatch.setattr(text_reading, "MAX_RECORD", 5000)
    monkeypatch.setattr(text_reading, "BLOCK", 1000)
    Path(name).write_bytes(SAVED[name])
    with pytest.raises(InputError, match="past the limit"):
        list(formats.read_documents(Path(name), DataConfig()))


@pytest.mark.parametrize("seed", range(10))
def test_streamed_json_equals_the_whole_file_wherever_blocks_end(monkeypatch, seed):
    draw = random.Random(seed)
    texts = ["".join(draw.choices('ab "\\[]{},\né😀', k=draw.randint(1, 40))) for _ in range(50)]
    Path("a.json").write_text(
        json.dumps([{"n": -1.5e7, "ok": True, "text": t} for t in texts], indent=seed % 3 or None)
    )
    monkeypatch.setattr(text_reading, "BLOCK", draw.randint(1, 50))
    assert list(formats.read_documents(Path("a.json"), DataConfig())) == texts


def documents(name, content, **settings):
    Path(name).write_text(content)
    return ["".join(document or "") for document in formats.read_documents(Path(name), DataConfig(**settings))]


@pytest.mark.parametrize("block", [1, 7, 300, 2**20])
def test_the_marker_parts_stories_unless_it_is_talked_about(monkeypatch, block):
    monkeypatch.setattr(text_reading, "BLOCK", block)
    stories = ["a" * 290, "b\n\nb", 'the <|endoftext|> marker, or "<|endoftext|>"', "d" * 600, "e"]
    assert documents("a.txt", "The end. <|endoftext|> Once") == ["The end.", "Once"]
    for joint in "\n<|endoftext|>\n", "<|endoftext|>", " <|endoftext|>\n\n":
        assert documents("a.txt", joint.join(stories) + joint) == stories


def test_chat_turns_and_several_columns_are_joined():
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": [{"type": "text", "text": "Hello"}]}]
    for name in "a.jsonl", "a.json":
        assert documents(name, json.dumps({"messages": turns})) == ["user: Hi\nassistant: Hello"]
    assert documents("a.jsonl", '{"conversations": [{"from": "human", "value": "Hi"}]}') == ["human: Hi"]
    for name, content in ("a.csv", "q,extra,a\nWhy,,So\n"), ("a.json", '[{"q": "Why", "extra": "", "a": "So"}]'):
        assert (
            documents(name, content, column="[q,extra,a]") == documents(name, content, column=["q", "a"]) == ["Why\nSo"]
        )
        with pytest.raises(InputError, match="no column 'answer'"):
            documents(name, content, column="[q,answer]")


def test_a_quote_in_a_tsv_joins_no_rows():
    texts = ['"Come in, he said', "and", 'sit down."', '"No," she said.']
    assert documents("a.tsv", "id\ttext\n" + "".join(f"{i}\t{text}\n" for i, text in enumerate(texts))) == texts


def test_real_files():
    alice, kafka = shared("inputs/alice_utf8_bom_crlf.txt"), shared("inputs/verwandlung_latin1.txt")
    Path("alice.txt").write_text(alice.read_text("utf-8-sig"), "utf-8")
    Path("kafka.txt").write_text(kafka.read_text("latin-1"), "utf-8")
    assert meta(alice)["fingerprint"] == meta("alice.txt")["fingerprint"]
    with pytest.raises(InputError, match="verwandlung_latin1.txt.*data.encoding"):
        meta(kafka)
    assert meta(kafka, "data.encoding=latin-1")["fingerprint"] == meta("kafka.txt")["fingerprint"]
    assert meta(shared("inputs/red_swan_multiline.csv"))["documents"] == 34
    with pytest.raises(InputError, match="'question', 'answer'.*data.column"):
        meta(shared("inputs/gsm8k_test.jsonl"))
    assert meta(shared("inputs/gsm8k_test.jsonl"), "data.column=question")["documents"] == 1319
