"""Encodes much text quickly, to exactly the tokens that the tokenizer gives, and measures the text behind each.

Text repeats its words, and a byte-level BPE encodes each word by itself. So each distinct word is encoded only once.
"""

import itertools
import json
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer

MAX_KNOWN_BYTES, BYTES_PER_ENTRY = 2**27, 120
SHARES = 8
WHITESPACE = [code for code in range(0x3001) if chr(code).isspace()]


class Spans(NamedTuple):
    sizes: np.ndarray  # for each token, the bytes of text that it stands for
    lost: int  # characters that were dropped, or became the unknown token. Whitespace does not count


def word_starts(text: np.ndarray) -> np.ndarray:
    """Marks some of the bytes at which GPT-2's pattern starts a word, whatever is around them.

    It does so where a run of letters ends, and at a space that no other whitespace follows.
    """
    is_letter = (text | 0x20) - ord("a") < 26
    may_begin_whitespace = (text <= ord(" ")) | (text == 0xC2) | (text - 0xE1 < 3)  # in UTF-8, of any kind
    starts = np.zeros(len(text), bool)
    starts[1:] = is_letter[:-1] & ~is_letter[1:] & (text[1:] < 0x80)
    starts[:-1] |= (text[:-1] == ord(" ")) & ~may_begin_whitespace[1:]
    return starts


def character_starts(text: np.ndarray) -> np.ndarray:
    return text & 0xC0 != 0x80


class Encoder:
    """Any other kind of tokenizer gets each text whole."""

    def __init__(self, tokenizer: Tokenizer, dtype: str) -> None:
        self.tokenizer, self.dtype = tokenizer, dtype
        self.known: dict[bytes, bytes] = {}  # the tokens of each word
        self.known_bytes = 0
        about = json.loads(tokenizer.to_str())
        model, splitter = about["model"], about["pre_tokenizer"] or {"type": None}
        is_plain_bpe = (
            model["type"] == "BPE"
            and splitter["type"] in ("ByteLevel", None)
            and not (about["normalizer"] or splitter.get("add_prefix_space"))
            and not any(value for key, value in model.items() if key not in ("type", "vocab", "merges"))
            and all(token["special"] for token in about["added_tokens"])  # which are never looked for
        )
        self.starts_in = None
        if is_plain_bpe and not model["merges"]:
            self.starts_in = character_starts
        elif is_plain_bpe and splitter.get("use_regex"):
            self.starts_in = word_starts
        self.unknown = model.get("unk_id", tokenizer.token_to_id(model.get("unk_token") or ""))
        self.is_dropped = cache(lambda character: not tokenizer.encode(character, add_special_tokens=False).ids)

        # A byte-level token is spelled with one letter for each byte. Without any rules, a token is its text.
        is_byte_level = "ByteLevel" in str(about["pre_tokenizer"])
        vocab = tokenizer.get_vocab()
        self.spelled = np.full(max(vocab.values(), default=0) + 1, np.nan)
        if is_byte_level or not (about["pre_tokenizer"] or about["normalizer"] or model.get("byte_fallback")):
            for token, number in vocab.items():
                if number != self.unknown:
                    self.spelled[number] = len(token if is_byte_level else token.encode())

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """Returns the tokens of each text."""
        if self.starts_in is None or not any(texts):
            return [np.frombuffer(tokens, self.dtype) for tokens in self._by_tokenizer(texts)]
        joined, text_edges = _join([text.encode() for text in texts])
        is_edge = np.append(self.starts_in(np.frombuffer(joined, np.uint8)), True)
        is_edge[text_edges - 1] = False  # what follows a text's last space is not part of that text
        is_edge[text_edges] = True
        word_edges = np.flatnonzero(is_edge)

        words = _strings(joined, word_edges).dictionary_encode()
        tokens = _strings(*_join(self._of_words(words.dictionary.to_pylist()))).take(words.indices)

        _, offsets, content = tokens.buffers()
        token_edges = np.frombuffer(offsets, np.int64)[np.searchsorted(word_edges, text_edges)]
        ids = np.frombuffer(content, self.dtype)
        return np.split(ids, token_edges // ids.itemsize)[1:-1]

    def measure(self, text: str, tokens: np.ndarray) -> Spans:
        """Tokens that spell the text out give their own sizes. The tokenizer's offsets are far slower."""
        if (sizes := self.spelled[tokens]).sum() == len(text.encode()):
            return Spans(sizes, 0)
        offsets = self.tokenizer.encode_batch([text], add_special_tokens=False)[0].offsets
        starts, ends = np.fromiter(itertools.chain.from_iterable(offsets), np.int64).reshape(-1, 2).T
        codes = np.frombuffer(text.encode("utf-32-le"), "<u4")

        def covered_by(chosen: np.ndarray | slice) -> np.ndarray:
            opened, closed = (np.bincount(edges[chosen], minlength=len(codes) + 1) for edges in (starts, ends))
            return (opened - closed).cumsum()[:-1] > 0

        # Offsets miss a character that is dropped from inside a token, and may misplace one that the model drops.
        dropped = np.isin(codes, [ord(character) for character in set(text) if self.is_dropped(character)])
        counts, unknown = ~np.isin(codes, WHITESPACE), covered_by(tokens == self.unknown)
        lost = max((counts & (unknown | missing)).sum() for missing in (~covered_by(slice(None)), dropped))
        return Spans(_sizes(codes, ends), int(lost))

    def _of_words(self, words: list[bytes]) -> list[bytes]:
        if self.known_bytes > MAX_KNOWN_BYTES:
            self.known, self.known_bytes = {}, 0
        found: list[Any] = list(map(self.known.get, words))
        new = [i for i, tokens in enumerate(found) if tokens is None]
        for i, tokens in zip(new, self._by_tokenizer([words[i].decode() for i in new])):
            found[i] = self.known[words[i]] = tokens
            self.known_bytes += BYTES_PER_ENTRY + len(words[i]) + len(tokens)
        return found

    def _by_tokenizer(self, texts: list[str]) -> list[bytes]:
        """It takes a share at a time, since its own record of each token is far larger than the token."""
        share = len(texts) // SHARES + 1
        return [
            np.array(encoding.ids, self.dtype).tobytes()
            for start in range(0, len(texts), share)
            for encoding in self.tokenizer.encode_batch_fast(texts[start : start + share], add_special_tokens=False)
        ]


def _sizes(codes: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Each token takes the text since the one before it. Tokens that end at the same character share that."""
    bytes_before = np.append(0, np.searchsorted([0, 0x80, 0x800, 0x10000], codes, "right").cumsum())
    ends = np.maximum.accumulate(ends)
    ends[ends == ends.max(initial=0)] = len(codes)
    edges, sharing = np.unique(ends, return_counts=True)
    return np.repeat(np.diff(bytes_before[edges], prepend=0) / sharing, sharing)


def _join(parts: list[bytes]) -> tuple[bytes, np.ndarray]:
    """Returns their bytes, and the offsets at which they begin and end."""
    return b"".join(parts), np.fromiter(map(len, [b"", *parts]), np.int64).cumsum()


def _strings(joined: bytes, edges: np.ndarray) -> pa.Array:
    return pa.Array.from_buffers(pa.large_binary(), len(edges) - 1, [None, pa.py_buffer(edges), pa.py_buffer(joined)])
