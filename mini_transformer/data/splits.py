"""Reads a source once into a temporary file, and deals its text out to the training and held-out splits."""

import hashlib
import itertools
import math
import pickle
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from functools import cached_property
from typing import IO, NamedTuple

import numpy as np

from mini_transformer.config.schema import DataConfig
from mini_transformer.data.documents import Document

PIECE = 2**14  # characters that are tokenized at once
LAST_WORD_END = re.compile(r".*\S(?= )|.*\S(?=\s)", re.DOTALL)  # where a byte-level tokenizer breaks anyway
GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread evenly over [0, 1)


class Piece(NamedTuple):
    split: str
    text: str
    ends_document: bool


def pieces(document: Document) -> Iterator[str]:
    """A document in pieces whose boundaries depend on its text alone. Nothing, if it is blank."""
    if document is None:
        return
    blocks = [document] if isinstance(document, str) else document
    text, blank = "", True
    for block in blocks:
        text, at = text + block, 0
        blank = blank and not block.strip()
        while len(text) - at > PIECE and not blank:
            word_end = LAST_WORD_END.match(text, at, at + PIECE)
            end = word_end.end() if word_end else at + PIECE
            yield text[at:end]
            at = end
        text = text[at:]
    if not blank:
        yield text


class Spool:
    """Text on disk, with the counts that splitting and the tokenizer need before they can start."""

    def __init__(self, file: IO[bytes], config: DataConfig, report: Callable[[int], None]) -> None:
        self.file, self.config, self.report = file, config, report
        self.characters: Counter[str] = Counter()
        self.hashes: dict[str, array[int]] = defaultdict(lambda: array("Q"))  # one for each document
        self.lengths = array("Q")  # of each document of the training text
        self.skipped_rows = 0

    def add(self, split: str, documents: Iterable[Document], limit: float) -> None:
        """Take documents until they end or `limit` characters have come."""
        if self.config.lines:
            documents = [self._joined(documents)]
        hashes = self.hashes[split]
        for document in documents:
            hasher, previous, start = hashlib.blake2b(digest_size=8), None, self.characters[split]
            for piece in pieces(document):
                if previous is not None:
                    pickle.dump((split, previous, False), self.file)
                previous = piece
                hasher.update(piece.encode())
                self.characters[split] += len(piece)
                self.report(self.characters.total())
                if self.characters[split] >= limit:
                    break
            if previous is None:
                self.skipped_rows += 1
                continue
            pickle.dump((split, previous, True), self.file)
            hashes.append(int.from_bytes(hasher.digest()))
            if split == "train":
                self.lengths.append(self.characters[split] - start)
            if self.characters[split] >= limit:
                break

    def _joined(self, rows: Iterable[Document]) -> Iterator[str]:
        for row in rows:
            line = "".join(pieces(row))
            self.skipped_rows += not line
            if line and not line.endswith("\n"):
                line += "\n"
            yield line

    @property
    def documents(self) -> int:
        return sum(map(len, self.hashes.values()))

    @property
    def alphabet(self) -> set[str]:
        return {character for _, piece, _ in self for character in set(piece)}

    @property
    def held_out_shares(self) -> dict[str, Fraction]:
        """The splits that the source lacks, with the share of its training text that each takes."""
        fractions = {"val": self.config.val_fraction, "test": self.config.test_fraction}
        return {name: Fraction(str(share)) for name, share in fractions.items() if share and name not in self.hashes}

    @cached_property
    def _originals(self) -> np.ndarray:
        """Returns the number of each training document's first exact copy. A copy goes to the same split."""
        hashes = np.array(self.hashes["train"], np.uint64)
        _, firsts, kinds = np.unique(hashes, return_index=True, return_inverse=True)
        return firsts[kinds]

    @cached_property
    def _by_document(self) -> list[str] | None:
        """The split of each document of the training text, or None if there are too few to hold out two."""
        shares = self.held_out_shares
        if shares and len(np.unique(self._originals)) * min(shares.values()) < 2:
            return None
        names = [*shares, "train"]
        edges = [float(edge) for edge in itertools.accumulate(shares.values())]
        splits = [names[i] for i in np.searchsorted(edges, (self._originals + 1) * GOLDEN % 1)]
        return splits if set(splits) == set(names) else None

    @cached_property
    def _tail(self) -> tuple[np.ndarray, list[tuple[str, int, int]]]:
        """Holds out the end of the text. Returns where each document begins, and each (split, start, end)."""
        is_original = self._originals == np.arange(len(self.lengths))
        lengths = np.array(self.lengths, np.int64) * is_original
        shares = {"train": 1 - sum(self.held_out_shares.values()), **self.held_out_shares}
        ends = [int(int(lengths.sum()) * share) for share in itertools.accumulate(shares.values())]
        return (lengths.cumsum() - lengths)[self._originals], list(zip(shares, [0, *ends], ends))

    def __iter__(self) -> Iterator[Piece]:
        by_document, (starts, edges) = self._by_document, self._tail
        size, document, within = self.file.seek(0, 2), 0, 0
        self.file.seek(0)
        while self.file.tell() < size:
            split, piece, last = pickle.load(self.file)
            if split != "train":
                yield Piece(split, piece, last)
                continue
            if by_document is not None:
                yield Piece(by_document[document], piece, last)
            else:
                at = int(starts[document]) + within
                for name, start, end in edges:
                    if part := piece[max(start - at, 0) : max(end - at, 0)]:
                        yield Piece(name, part, last and at + len(piece) <= end)
            document, within = (document + 1, 0) if last else (document, within + len(piece))

    def leaked(self) -> int:
        """How many held-out documents also occur among the training documents."""
        hashes = np.array(self.hashes["train"], np.uint64)
        if self._by_document is not None:
            trains = np.array([split == "train" for split in self._by_document], bool)
        else:
            starts, edges = self._tail
            trains = starts < edges[0][2]
        held = [np.array(own, np.uint64) for split, own in self.hashes.items() if split != "train"]
        return int(np.isin(np.concatenate([hashes[~trains], *held]), hashes[trains]).sum())
