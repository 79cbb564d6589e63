"""The tokenizer itself, given each text whole, is the reference."""

import random
import sys

import pytest
from tokenizers import normalizers, pre_tokenizers

from mini_transformer.data import encoder
from mini_transformer.data.encoder import Encoder
from mini_transformer.data.tokenizer import for_characters, train_bpe

SPACES = [character for character in map(chr, range(sys.maxunicode)) if character.isspace()]
PARTS = [
    *("the", "The", "cat", "s", "t", "'s", "'re", "'ll", "'", "1", "42", ".", "!?", "_", "@[`{", "\0", "\x7f"),
    *("é", "e\u0301", "ß", "«", "…", "’", "中文", "ሴ", "あ", "😀", "²", "\u200b", "\u180e", "<|endoftext|>"),
    *(*SPACES, *[" "] * 25, *["\n"] * 5),
]


def texts(seed):
    draw = random.Random(seed)
    return ["".join(draw.choices(PARTS, k=draw.choice([0, 1, 2, 5, 60]))) for _ in range(1500)]


def changed(**parts):
    tokenizer = train_bpe(texts(0), 3000)
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    return tokenizer


def with_a_phrase():
    (tokenizer := changed()).add_tokens(["the cat", "s "])
    return tokenizer


TOKENIZERS = {
    "bpe": changed,
    "bytes": lambda: train_bpe([], 257),
    "char": lambda: for_characters(set("".join(PARTS))),
    "prefix": lambda: changed(pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "no pattern": lambda: changed(pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)),
    "normaliser": lambda: changed(normalizer=normalizers.Strip()),
    "added": with_a_phrase,
}


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_the_tokens_are_the_tokenizers_own(kind, monkeypatch):
    tokenizer = TOKENIZERS[kind]()
    tokenizer.encode_special_tokens = True
    ours = Encoder(tokenizer, "<u2")
    assert bool(ours.starts_in) == (kind in ("bpe", "bytes", "char"))
    for seed, most_bytes in (1, 2**27), (2, 2**27), (3, 100):  # with words that it knows, and after it forgets them
        monkeypatch.setattr(encoder, "MAX_KNOWN_BYTES", most_bytes)
        expected = [tokenizer.encode(text).ids for text in texts(seed)]
        assert [ids.tolist() for ids in ours.encode(texts(seed))] == expected


def test_its_memory_of_words_is_bounded(monkeypatch):
    monkeypatch.setattr(encoder, "MAX_KNOWN_BYTES", 10_000)
    ours = Encoder(changed(), "<u2")
    for start in range(0, 1000, 50):
        ours.encode([" ".join(map(str, range(start, start + 50)))])
        assert 50 <= len(ours.known) <= 150
