"""Which tokens a step trains on, and which tokens every evaluation uses."""

import hashlib
import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mini_transformer.config.schema import Config, derive_seed, digest
from mini_transformer.data.cache import HELD_OUT, Corpus
from mini_transformer.storage.folder import RunFolder

Rows = tuple[np.ndarray, np.ndarray]
EVAL_BLOCK, EVAL_TOKENS = 256, 32_768


@lru_cache(maxsize=4)
def _epoch(seed: int, epoch: int, windows: int, context: int) -> np.ndarray:
    """Where each window starts, shuffled. Later epochs shift the grid, so no text is always cut at the same place."""
    random = np.random.RandomState(derive_seed(seed, "epoch", epoch) % 2**32)  # its stream is frozen across releases
    return random.permutation(windows) * context + (random.randint(context) if epoch else 0)


def training_batch(tokens: np.ndarray, config: Config, step: int, skip: int = 0) -> np.ndarray:
    """The global batch of a step (from 1), as (batch_size, context + 1): a function of (seed, step) alone.

    `skip` is the number of windows in this order that earlier runs have trained the same weights on.
    """
    size, context = config.train.batch_size, config.model.context
    windows = (len(tokens) - 1) // context
    numbers = range(skip + (step - 1) * size, skip + step * size)
    starts = np.array([_epoch(config.seed, n // windows, windows, context)[n % windows] for n in numbers])
    return tokens[(starts[:, None] + np.arange(context + 1)) % len(tokens)].astype(np.int64)


def order_key(config: Config, fingerprint: str) -> str:
    """The same for runs that draw the same windows in the same order. `fingerprint` is that of the tokens."""
    return digest(fingerprint, config.model.context, config.seed)


def windows_drawn(run: RunFolder) -> dict[str, int]:
    """Counts the windows of each order that a run's last weights were trained on, in it and in the runs before it."""
    result, key = run.result, order_key(run.config, run.inputs.data)
    steps = result.steps if result and result.status == "finished" else max(run.checkpoints, default=0)
    return run.drawn_before | {key: run.drawn_before.get(key, 0) + steps * run.config.train.batch_size}


class Evaluation(NamedTuple):
    """The part of a split that a model is scored on."""

    rows: Rows  # inputs and targets, each (rows, context). A target of -1 is not scored
    text_bytes: float  # of the text that the targets were encoded from

    @property
    def tokens(self) -> int:
        return int((self.rows[1] >= 0).sum())

    def bits_per_byte(self, loss: float) -> float:
        """Converts a mean loss in nats."""
        return loss * self.tokens / max(self.text_bytes, 1) / math.log(2)


def evaluation_of(tokens: np.ndarray, sizes: np.ndarray, config: Config) -> Evaluation:
    """Takes blocks that are spread evenly over a split. `sizes` has the bytes that each token stands for."""
    context, available, block = config.model.context, len(tokens) - 1, EVAL_BLOCK
    wanted = EVAL_TOKENS if config.train.eval_tokens is None else config.train.eval_tokens
    if not 0 < wanted < available:
        block, starts = available, np.array([0])
    else:
        block = min(block, wanted)
        starts = np.arange(wanted // block) * (available // (wanted // block))
    # In a longer context the blocks take turns at each place in the row, after the text that leads up to them.
    places = max(context // block, 1)
    lead = np.minimum(np.arange(len(starts)) % places * block, starts)[:, None]
    offsets = np.arange(-(-block // context) * context) - lead
    positions = starts[:, None] + np.minimum(offsets, block - 1)
    is_scored = (offsets >= 0) & (offsets < block)
    targets = np.where(is_scored, tokens[positions + 1].astype(np.int64), -1)
    rows = tokens[positions].astype(np.int64).reshape(-1, context), targets.reshape(-1, context)
    return Evaluation(rows, float(sizes[positions[is_scored] + 1].sum(dtype=float)))


def evaluation_splits(corpus: Corpus, config: Config) -> dict[str, Evaluation]:
    splits = [split for split in HELD_OUT if corpus.meta["tokens"][split] > 1]
    return {split: evaluation_of(corpus.tokens(split), corpus.sizes(split), config) for split in splits}


def evaluation_fingerprint(splits: dict[str, Evaluation]) -> str:
    """Hashes the tokens to be predicted. Two losses are comparable only if these hashes are equal."""
    all_targets = [evaluation.rows[1] for evaluation in splits.values()]
    return hashlib.sha256(b"".join(targets[targets >= 0].tobytes() for targets in all_targets)).hexdigest()[:16]
