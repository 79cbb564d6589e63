"""How much of the text each token stands for, and how much of it no token does."""

import itertools
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

WHITESPACE = [code for code in range(0x3001) if chr(code).isspace()]


class Spans(NamedTuple):
    sizes: np.ndarray  # for each token, the bytes of text that it stands for
    lost: int  # characters that were dropped, or became the unknown token. Whitespace does not count


class SpanMeter:
    def __init__(self, tokenizer: Tokenizer, about: dict[str, Any]) -> None:
        """`about` is the content of its tokenizer.json."""
        self.tokenizer, model = tokenizer, about["model"]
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


def _sizes(codes: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Each token takes the text since the one before it. Tokens that end at the same character share that."""
    bytes_before = np.append(0, np.searchsorted([0, 0x80, 0x800, 0x10000], codes, "right").cumsum())
    ends = np.maximum.accumulate(ends)
    ends[ends == ends.max(initial=0)] = len(codes)
    edges, sharing = np.unique(ends, return_counts=True)
    return np.repeat(np.diff(bytes_before[edges], prepend=0) / sharing, sharing)
