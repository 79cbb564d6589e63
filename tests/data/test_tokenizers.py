"""Other people's tokenizers. The reference for every count of bytes is the text itself."""

import json
import math
import random
from pathlib import Path

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from helpers import run
from mini_transformer import InputError, load_config
from mini_transformer.data.cache import prepare
from mini_transformer.data.tokenizer import end_of_text, train_bpe

LETTERS = "abcdefghijklmnopqrstuvwxyz"
OWN = "tokenizer=pretrained", "tokenizer.name=t.json"


def words(alphabet, count=400):
    draw = random.Random(0)
    return " ".join("".join(draw.choices(alphabet, k=draw.randint(1, 6))) for _ in range(count))


def built(model, **parts):
    tokenizer = Tokenizer(model)
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    return tokenizer


def numbered(tokens):
    return {token: i for i, token in enumerate(tokens)}


def byte_fallback():
    vocab = numbered(["<unk>", "▁", *(f"<0x{i:02X}>" for i in range(256))])
    model = models.BPE(vocab, [], unk_token="<unk>", byte_fallback=True)
    return built(model, normalizer=normalizers.Replace(" ", "▁"), decoder=decoders.ByteFallback())


def word_piece(**parts):
    vocab = numbered(["[UNK]", *LETTERS, *(f"##{letter}" for letter in LETTERS)])
    return built(models.WordPiece(vocab, unk_token="[UNK]"), pre_tokenizer=pre_tokenizers.Whitespace(), **parts)


def unigram():
    model = models.Unigram([(token, -1.0) for token in ("<unk>", "▁", "▁a", "ab", *LETTERS)], unk_id=0)
    return built(model, pre_tokenizer=pre_tokenizers.Metaspace())


def byte_level(**parts):
    tokenizer = train_bpe([words("あいうab")], 300)
    return built(tokenizer.model, **{"pre_tokenizer": tokenizer.pre_tokenizer} | parts)


def corpus_of(tokenizer, text, held_out=None):
    tokenizer.save("t.json")
    Path("a.txt").write_text(text, "utf-8")
    Path("b.txt").write_text(held_out or text[::-1], "utf-8")
    return prepare(load_config([*OWN, "data.path=a.txt", "data.val_path=b.txt", "data.test_fraction=0"]))


@pytest.mark.parametrize(
    ("tokenizer", "alphabet"),
    [
        (byte_fallback, "あé😀a"),
        (word_piece, LETTERS),
        (lambda: word_piece(normalizer=normalizers.BertNormalizer()), "aBÉ\t\n"),
        (unigram, "abc"),
        (byte_level, "あいうaé"),
        (lambda: byte_level(normalizer=normalizers.NFKC()), "ｱﬁa"),
        (lambda: byte_level(pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=True)), "あab"),
    ],
)
def test_the_tokens_share_out_the_bytes_of_the_text(tokenizer, alphabet):
    text = words(alphabet, 6000)  # of more than one piece
    corpus = corpus_of(tokenizer(), text[:99], text)
    assert corpus.sizes("val").sum(dtype=float) == pytest.approx(len(text.encode()), abs=0.01)
    assert len(corpus.sizes("val")) == len(corpus.tokens("val")) and not any(corpus.meta["lost"].values())


def test_a_token_takes_the_space_before_it_and_a_separator_nothing():
    assert corpus_of(word_piece(), "x", "ab   c ").sizes("val").tolist() == [1, 1, 5, 0]


def test_bits_per_byte_where_rows_end_inside_characters(make, cli):
    byte_fallback().save("t.json")
    Path("a.txt").write_text(words("あいうえお", 2000), "utf-8")
    Path("other.txt").write_text(words("かきé"), "utf-8")
    folder = run(make(*OWN, "data.path=a.txt", "train.steps=1"))
    assert folder.result.val_bpb == pytest.approx(folder.result.val_loss / math.log(2))  # each token is one byte

    stored = json.loads((folder.path / "result.json").read_text())
    del stored["data"]["eval_bytes"]  # as in format 4, whose figure was wrong
    (folder.path / "result.json").write_text(json.dumps(stored | {"test_bpb": 1.0}))
    for text in [], ["data.path=other.txt"], ["data.test_path=other.txt"]:
        scores = json.loads(cli("evaluate", folder.path, *text, "--json")[1])
        assert scores["bits_per_byte"] == pytest.approx(scores["loss"] / math.log(2))


def merging_over_digits():
    model = models.BPE(numbered(["a", "b", "ab", " "]), [("a", "b")])
    return built(model, normalizer=normalizers.Replace(Regex(r"\d"), ""))


@pytest.mark.parametrize(
    ("tokenizer", "text", "share"),
    [
        (word_piece, "abc αβγδε ", 50),
        (word_piece, "abc abcdε ", 50),  # one letter costs the whole word
        (unigram, "abc αβ ab ", 20),
        (merging_over_digits, "a12b 7 ab ", 30),
        (lambda: built(models.BPE(numbered("ab "), [])), "a12b 7 ab ", 30),
        (lambda: byte_level(normalizer=normalizers.Replace(Regex(r"\d"), "")), "a12b 7 ab ", 30),
    ],
)
def test_a_tokenizer_that_loses_text_is_refused(tokenizer, text, share):
    for split, texts in ("train", (text * 50, "ab " * 50)), ("val", ("ab " * 50, text * 50)):
        with pytest.raises(InputError, match=f"loses {share}.0% of the characters in the {split} .* tokenizer=bpe"):
            corpus_of(tokenizer(), *texts).require(4)


def test_a_rare_unknown_word_is_allowed_and_other_text_is_checked_too(make, cli):
    word_piece().save("t.json")
    Path("a.txt").write_text(words(LETTERS, 3000).replace(" a ", " α "), "utf-8")
    Path("greek.txt").write_text(words("αβγ"), "utf-8")
    config = make(*OWN, "data.path=a.txt", "train.steps=1")
    assert 0 < prepare(config).meta["lost"]["train"] < 0.01
    status, _, error = cli("evaluate", run(config).path, "data.path=greek.txt")
    assert status == 2 and "The tokenizer loses" in error


def test_a_stored_run_that_lost_its_text_gets_no_bits_per_byte(make, cli, monkeypatch):
    word_piece().save("t.json")
    Path("a.txt").write_text(words("abcαβγ", 3000), "utf-8")
    with monkeypatch.context() as earlier:
        earlier.setattr("mini_transformer.data.cache.MAX_LOST", 1)
        path = run(make(*OWN, "data.path=a.txt", "train.steps=1")).path / "result.json"
    del (result := json.loads(path.read_text()))["data"]["eval_bytes"]
    path.write_text(json.dumps(result))
    scores = json.loads(cli("evaluate", path.parent, "--json")[1])
    assert (scores["loss"], scores["bits_per_byte"]) == (result["test_loss"], None)


@pytest.mark.parametrize(
    ("special", "end"),
    [
        (["[BOS]", "[EOS]"], "[EOS]"),
        (["<end_of_image>", "<｜end▁of▁sentence｜>"], "<｜end▁of▁sentence｜>"),
        (["<eot>", "</s>"], "</s>"),
        (["<fin>"], "<|endoftext|>"),
    ],
)
def test_every_document_ends_in_a_separator(special, end):
    (tokenizer := word_piece()).add_special_tokens(special)
    corpus = corpus_of(tokenizer, "abc", "de")
    assert [corpus.tokenizer.id_to_token(i) for i in corpus.tokens("val")] == ["d", "##e", end]
    assert end_of_text(corpus.tokenizer) == corpus.tokens("train")[-1] < corpus.meta["vocab_size"]


def test_a_trained_model_gains_no_separator_and_says_so(make, text_file, capsys):
    first = run(make("tokenizer=char", "train.steps=1"))
    corpus = prepare(make(f"init_from={first.path}", f"data.val_path={text_file}"))
    assert corpus.meta["vocab_size"] == first.result.data["vocab_size"]
    assert "nothing separates the documents" in " ".join(capsys.readouterr().out.split())


def test_a_sentencepiece_model_is_named():
    Path("pieces.model").write_bytes(b"\n\x0e\n\x05<unk>\x15\0\0\0\x80\x18\x02")
    with pytest.raises(InputError, match="not UTF-8 text. A SentencePiece model.* give the tokenizer.json"):
        prepare(load_config(["tokenizer=pretrained", "tokenizer.name=pieces.model"]))
