"""The token cache: built once for a text and its settings, and memory-mapped by every run that uses it."""

import itertools
import math
import os
import shutil
import tempfile
import textwrap
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from tokenizers import Tokenizer

from mini_transformer.config.schema import BYTE_VOCAB, Config, DataConfig, TokenizerConfig, digest
from mini_transformer.console import progress, say, say_detail, warn
from mini_transformer.data import tokenizer as tokenizing
from mini_transformer.data.sources import Source, all_sources
from mini_transformer.data.splits import Piece, Spool
from mini_transformer.errors import InputError
from mini_transformer.formats import FORMAT, read_json
from mini_transformer.storage.files import file_hash, to_json, write_atomic, writing
from mini_transformer.storage.folder import RunFolder

CACHE_VERSION = 6  # raise it when a change to the readers gives a text other tokens
SPLITS, HELD_OUT = ("train", "val", "test"), ("val", "test")
MAX_LOST = 0.01  # the share of a split's characters that a tokenizer may lose
CHARACTERS_PER_TOKEN = 6  # how much text to read for data.max_tokens; subword tokens average 3 to 5
BATCH_CHARACTERS, MAX_THREADS = 2**21, 8
SAMPLE_CHARACTERS = 2**21  # of a split that is not scored, this much shows what the tokenizer loses


@dataclass
class Corpus:
    path: Path
    meta: dict[str, Any]

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return tokenizing.load(self.path / "tokenizer.json")

    def tokens(self, split: str) -> np.ndarray:
        return self._mapped(split, "bin", self.meta["dtype"])

    def sizes(self, split: str) -> np.ndarray:
        """The bytes of text that each token stands for. Only a split that was prepared to be scored has them."""
        if self.meta["lost"][split] > MAX_LOST:  # so that a stored run with such a tokenizer gets no bits per byte
            return np.full(self.meta["tokens"][split], np.nan)
        return self._mapped(split, "sizes", "<f4")

    def _mapped(self, split: str, kind: str, dtype: str) -> np.ndarray:
        if not self.meta["tokens"][split]:
            return np.empty(0, dtype)
        return np.memmap(self.path / f"{split}.{kind}", dtype, "r")

    def require_little_lost(self) -> None:
        split, share = max(self.meta["lost"].items(), key=lambda item: item[1])
        if share > MAX_LOST:
            raise InputError(
                f"The tokenizer loses {share:.1%} of the characters in the {split} split, and the limit is "
                f"{MAX_LOST:.0%}. It drops them or turns them into its unknown token, which would flatter the loss. "
                "Train with tokenizer=bpe, which loses nothing, or with a tokenizer that was made for such text."
            )

    def require(self, context: int) -> None:
        """Refuses a text that the tokenizer loses, or that is too short for one window or for an evaluation."""
        self.require_little_lost()
        counts = self.meta["tokens"]
        if counts["train"] <= context:
            raise InputError(
                f"Too little text: the training split has {counts['train']:,} tokens, and model.context={context} "
                f"needs at least {context + 1:,}. Give more text, or lower model.context."
            )
        if counts["val"] < 2:
            raise InputError(
                f"Too little text: the validation split has {counts['val']} tokens and needs at least 2. "
                "Give more text, or raise data.val_fraction."
            )


def prepare(config: Config, scored: tuple[str, ...] = HELD_OUT) -> Corpus:
    """`scored` are the splits on which a model may be evaluated."""
    data = config.data
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "mini-transformer")
    root = Path(data.cache_dir or default).expanduser().absolute()
    with writing(root):
        root.mkdir(parents=True, exist_ok=True)
    name = config.init_from or config.tokenizer.name
    if config.init_from:
        config = replace(config, tokenizer=RunFolder(config.init_from).config.tokenizer)
    pretrained = tokenizing.load(tokenizing.pretrained_file(name)) if name else None

    unkeyed = "path", "hub", "revision", "cache_dir"
    settings = {key: value for key, value in asdict(data).items() if not key.endswith(unkeyed)}
    kind = pretrained.to_str() if pretrained else [config.tokenizer.kind, config.tokenizer.vocab_size]
    note = root / f"{digest(data.hub, data.revision, settings, kind)}.revision"
    sources = all_sources(data, note)
    contents = {split: source.content for split, source in sources.items()}
    may_add_end = bool(pretrained and not config.init_from and tokenizing.end_of_text(pretrained) is None)
    folder = root / digest(CACHE_VERSION, contents, settings, kind, scored, may_add_end)
    if not _intact(folder):
        with writing(folder), FileLock(folder.with_suffix(".lock")):
            if not _intact(folder):  # another process may have built it meanwhile
                if folder.exists():
                    warn(f"The cached tokens in {folder} are damaged, and are being made again.")
                say(f"Preparing {sources['train'].name}")
                _build(folder, config, sources, pretrained, scored)
    if (commit := sources["train"].commit) and not (note.exists() and note.read_text() == commit):
        write_atomic(note, commit)

    corpus = Corpus(folder, read_json(folder / "meta.json"))
    _describe(corpus, sources, data)
    return corpus


def _describe(corpus: Corpus, sources: dict[str, Source], config: DataConfig) -> None:
    meta, counts = corpus.meta, corpus.meta["tokens"]
    say_detail(
        f"Data: {sources['train'].name}. Documents: {meta['documents']:,}. Vocabulary: {meta['vocab_size']:,}.\n"
        f"Tokens: {counts['train']:,} train, {counts['val']:,} validation, {counts['test']:,} test."
    )
    if meta["skipped_rows"]:
        say_detail(f"Empty rows or files skipped: {meta['skipped_rows']:,}.")
    if skipped := [path.name for source in sources.values() for path in source.skipped_files]:
        warn(f"Files of other kinds skipped: {len(skipped):,} ({textwrap.shorten(', '.join(skipped), 200)}).")
    if config.column != DataConfig.column and all(source.is_plain_text for source in sources.values()):
        warn(f"data.column={config.column} has no effect on plain text, which has no columns.")
    if meta["documents"] > 1 and not meta["has_end"]:
        warn("The run's tokenizer has no end-of-text token, so nothing separates the documents.")
    if meta["leaked_documents"]:
        warn(
            f"Held-out documents that also occur in the training split: {meta['leaked_documents']:,}. "
            "Held-out losses will look better than they are. Remove the duplicates."
        )


def _fingerprint(folder: Path) -> str:
    return digest([file_hash(folder / f"{split}.bin") for split in SPLITS])


def _checksum(folder: Path, meta: dict[str, Any]) -> str:
    files = [folder / "tokenizer.json", *(folder / f"{split}.sizes" for split in SPLITS)]
    return digest(list(map(file_hash, files)), meta | {"checksum": None})


def _intact(folder: Path) -> bool:
    try:
        meta = read_json(folder / "meta.json")
        return (meta["fingerprint"], meta["checksum"]) == (_fingerprint(folder), _checksum(folder, meta))
    except (OSError, KeyError, InputError):
        return False


def _build(
    folder: Path, config: Config, sources: dict[str, Source], pretrained: Tokenizer | None, scored: tuple[str, ...]
) -> None:
    partial = folder.with_suffix(".partial")
    for stale in partial, folder:
        shutil.rmtree(stale, ignore_errors=True)
    partial.mkdir()
    try:
        with tempfile.TemporaryFile(dir=partial) as file:
            with progress("Reading", None) as update:
                spool = Spool(file, config.data, lambda count: update(count, f"{count / 1e6:.1f}M characters"))
                _read(spool, config, sources)
            if pretrained and config.tokenizer.kind == "char":
                tokenizing.require_characters(pretrained, spool.alphabet, "The text")
            tokenizer = pretrained or _fit_tokenizer(spool, config.tokenizer)
            if spool.documents > 1 and not config.init_from and tokenizing.end_of_text(tokenizer) is None:
                tokenizer.add_special_tokens([tokenizing.END_OF_TEXT])
            write_atomic(partial / "tokenizer.json", tokenizer.to_str())
            meta = _encode(spool, pretrained or tokenizing.load(partial / "tokenizer.json"), partial, scored)
        meta["checksum"] = _checksum(partial, meta)
        write_atomic(partial / "meta.json", to_json(meta, 2))
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _read(spool: Spool, config: Config, sources: dict[str, Source]) -> None:
    data = config.data
    splits = sources["train"].open()
    for split in sources.keys() - {"train"}:
        own = sources[split].open()
        splits[split] = own.get(split, own["train"])
    limit = (data.max_tokens or math.inf) * (1 if config.tokenizer.kind in ("char", "bytes") else CHARACTERS_PER_TOKEN)
    for split in filter(splits.__contains__, SPLITS):
        share = 1 - data.val_fraction - data.test_fraction if split == "train" else 1
        with closing(splits[split]) as documents:  # type: ignore[type-var]
            spool.add(split, documents, limit / share)
        if not spool.characters[split]:
            raise InputError(
                f"Too little text: {sources.get(split, sources['train']).name} has none for the {split} split."
            )


def _fit_tokenizer(spool: Spool, config: TokenizerConfig) -> Tokenizer:
    if config.kind == "char":
        return tokenizing.for_characters(spool.alphabet)
    size = tokenizing.planned_vocab_size(config)
    if size == BYTE_VOCAB:
        return tokenizing.train_bpe([], size)
    wanted = min(max(1000 * size, 4_000_000), 32_000_000)  # characters, spread over the training split
    training = (piece for split, piece, _ in spool if split == "train")
    return tokenizing.train_bpe(itertools.islice(training, 0, None, spool.characters["train"] // wanted + 1), size)


def _batches(spool: Spool) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in spool:
        batch.append(piece)
        size += len(piece.text) + 16
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _encode(spool: Spool, tokenizer: Tokenizer, folder: Path, scored: tuple[str, ...]) -> dict[str, Any]:
    from mini_transformer.data.encoder import Encoder, Spans  # pyarrow is slow to import

    vocab_size, end = tokenizing.vocab_size(tokenizer), tokenizing.end_of_text(tokenizer)
    dtype = "<u2" if vocab_size <= 2**16 else "<u4"
    encoder = Encoder(tokenizer, dtype)
    separator = np.array([end] if end is not None and spool.documents > 1 else [], dtype)
    counts, done = dict.fromkeys(SPLITS, 0), 0
    lost, measured = Counter[str](), Counter[str]()  # characters
    cap, threads = spool.config.max_tokens or 2**63, min(os.cpu_count() or 1, MAX_THREADS)
    stride = spool.characters["train"] // SAMPLE_CHARACTERS + 1

    def encoded(batch: list[Piece]) -> list[tuple[Piece, np.ndarray, Spans | None]]:
        wanted = [piece for piece in batch if counts[piece.split] < cap]
        return [
            (piece, ids, encoder.measure(piece.text, ids) if piece.split in scored or i % stride == 0 else None)
            for i, (piece, ids) in enumerate(zip(wanted, encoder.encode([piece.text for piece in wanted])))
        ]

    with ExitStack() as stack:
        update = stack.enter_context(progress("Tokenizing", spool.characters.total()))
        files = {split: stack.enter_context((folder / f"{split}.bin").open("wb")) for split in SPLITS}
        sizes = {split: stack.enter_context((folder / f"{split}.sizes").open("wb")) for split in SPLITS}
        pool, batches = stack.enter_context(ThreadPoolExecutor(threads)), _batches(spool)
        while wave := list(itertools.islice(batches, 2 * threads)):  # `map` would read all the text at once
            for piece, ids, spans in itertools.chain.from_iterable(pool.map(encoded, wave)):
                ids = (np.append(ids, separator) if piece.ends_document else ids)[: cap - counts[piece.split]]
                files[piece.split].write(ids.tobytes())
                counts[piece.split] += len(ids)
                if spans:
                    lost[piece.split] += spans.lost
                    measured[piece.split] += len(piece.text)
                if spans and piece.split in scored:  # the separator stands for no text
                    sizes[piece.split].write(np.append(spans.sizes, 0)[: len(ids)].astype("<f4").tobytes())
            done += sum(len(piece.text) for batch in wave for piece in batch)
            update(done, f"{sum(counts.values()) / 1e6:.1f}M tokens")
        for file in *files.values(), *sizes.values():
            file.flush()
            os.fsync(file.fileno())
    return {
        "format": FORMAT,
        "fingerprint": _fingerprint(folder),
        "tokenizer": digest(tokenizer.get_vocab()),
        "vocab_size": vocab_size,
        "dtype": dtype,
        "tokens": counts,
        "lost": {split: lost[split] / max(measured[split], 1) for split in SPLITS},
        "has_end": end is not None,
        "documents": spool.documents,
        "skipped_rows": spool.skipped_rows,
        "leaked_documents": spool.leaked(),
    }
