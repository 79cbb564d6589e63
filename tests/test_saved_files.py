"""A table of results, a log and a corpus, each saved again in the ways that people save them."""

import csv
import gzip
import io
import itertools
import json
import unicodedata
from pathlib import Path

import pytest

from mini_transformer import InputError
from mini_transformer.config.schema import DataConfig
from mini_transformer.data.documents import read_documents
from mini_transformer.data.text import given_encoding
from mini_transformer.tools.compare import read_table
from mini_transformer.tools.diagnose import Asked, read_curve

ABOVE = {
    "nothing": [],
    "a title": [["Training loss"]],
    "a padded title": [["Run 3, validation loss", "", ""], ["", "", ""], []],
    "notes": [["Exported", "2026-01-05"], ["Our ablation", "second try", "loss"], []],
}
SPELLINGS = str, str.upper, lambda name: name.replace("_", " ").title(), lambda name: f" {name.replace('_', '/')} "


def saved_tables(header, rows):
    """Each as a path and its encoding."""
    choices = ABOVE.values(), ",;\t", SPELLINGS, ("\n", "\r\n"), (csv.QUOTE_MINIMAL, csv.QUOTE_ALL)
    encodings = itertools.cycle(["utf-8", "utf-8-sig", "utf-16", "cp1252", "utf-8"])
    for (above, delimiter, spell, ending, quoting), encoding in zip(itertools.product(*choices), encodings):
        out = io.StringIO()
        out.write(f"sep=;{ending}" if delimiter == ";" else "")
        decimal = "," if delimiter == ";" else "."
        cells = [[str(cell).replace(".", decimal) if isinstance(cell, float) else cell for cell in row] for row in rows]
        writer = csv.writer(out, delimiter=delimiter, lineterminator=ending, quoting=quoting)
        writer.writerows([*above, map(spell, header), *cells[:2], [""] * len(header), *cells[2:], []])
        path = Path("saved.csv.gz" if quoting and above else "saved.csv")
        content = out.getvalue().encode(encoding)
        path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
        yield path, encoding.removesuffix("-sig")


def saved_json(header, rows):
    records = [dict(zip(header, row)) for row in rows]
    columns = {name: [record[name] for record in records] for name in header}
    as_pandas = {name: dict(enumerate(values)) for name, values in columns.items()}
    for tree in records, {"name": "mine", "runs": records}, columns, as_pandas:
        Path("saved.json").write_text(json.dumps(tree, indent=1))
        yield Path("saved.json"), "utf-8"
    Path("saved.jsonl").write_text("\n\n".join(map(json.dumps, records)), "utf-16")
    yield Path("saved.jsonl"), "utf-16"


def test_a_table_of_results():
    header = "arm", "seed", "val_loss"
    rows = [(arm, seed, base + seed / 4) for arm, base in (("café", 3.0), ("mean", 2.0)) for seed in range(3)]
    for path, encoding in itertools.chain(saved_tables(header, rows), saved_json(header, rows)):
        found = read_table(path, given_encoding(encoding), ["arm"], "val_loss", "seed")
        assert found.by_arm == {"café": {0: 3, 1: 3.25, 2: 3.5}, "mean": {0: 2, 1: 2.25, 2: 2.5}} and not found.cautions


@pytest.mark.parametrize("seed", [None, "seed"])
@pytest.mark.parametrize("total", ["Total,,9", "GRAND TOTAL:,6,9", ",Average,9", "b,mean,9", "b mean,,9"])
def test_a_total_or_another_unicode_form_is_not_another_arm(total, seed):
    other_form = unicodedata.normalize("NFD", "é")
    Path("r.csv").write_text(f"arm,seed,loss\né,1,1\n{other_form},2,2\nb,1,3\nb,2,4\n{total}\n", "utf-8")
    found = read_table(Path("r.csv"), given_encoding(), ["arm"], "loss", seed)
    assert found.by_arm == {"é": {0: 1, 1: 2}, "b": {0: 3, 1: 4}} and "line 6 sums up" in found.cautions[0]


def test_a_log():
    header, rows = ("step", "train_loss", "val_loss"), [(10 * i, 5 - i / 8, 5.5 - i / 8) for i in range(12)]
    for path, encoding in itertools.chain(saved_tables(header, rows), saved_json(header, rows)):
        for named in {}, {"loss": "train_loss", "val": "Val Loss"}:
            curve = read_curve(path, Asked(encoding=given_encoding(encoding), **named))
            assert list(zip(curve.steps, curve.loss, curve.val_loss, strict=True)) == rows


def test_a_corpus():
    texts = ["images, text, and sound", 'a "café"; two\nlines', "text", "007", "the end"]
    for path, encoding in saved_tables(("id", "body_text"), list(enumerate(texts))):
        config = DataConfig(column="body_text", encoding=encoding)
        assert list(filter(None, read_documents(path, config))) == texts


@pytest.mark.parametrize("name", ["verses.json", "verses.jsonl"])
def test_a_records_lines_are_one_document(name):
    records = [{"name": "a", "lines": ["one", "", "two"]}, {"name": "b", "lines": ["three"]}]
    Path(name).write_text("\n".join(map(json.dumps, records)) if name.endswith("l") else json.dumps(records))
    assert list(read_documents(Path(name), DataConfig(column="lines"))) == ["one\n\ntwo", "three"]


def test_another_encoding_is_never_guessed(cli):
    Path("r.csv").write_text("arm,loss\né,1\né,2\nb,3\nb,5", "cp1252")
    assert "--encoding" in cli("compare", "r.csv", "--by=arm", "--value=loss")[2]
    assert "é" in cli("compare", "r.csv", "--by=arm", "--value=loss", "--encoding=cp1252")[1]
    with pytest.raises(InputError, match="not a text encoding"):
        read_curve(Path("r.csv"), Asked(encoding=given_encoding("klingon")))
