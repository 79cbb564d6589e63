"""Which tokens a step trains on, and which tokens every evaluation uses."""

import hashlib
from functools import lru_cache

import numpy as np

from mini_transformer.config.schema import Config, derive_seed, digest
from mini_transformer.data.cache import Corpus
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


def evaluation_rows(tokens: np.ndarray, config: Config) -> Rows:
    """Inputs and targets, each (rows, context), from blocks spread evenly over a split. A target of -1 is unscored."""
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
    targets = np.where((offsets >= 0) & (offsets < block), tokens[positions + 1].astype(np.int64), -1)
    return tokens[positions].astype(np.int64).reshape(-1, context), targets.reshape(-1, context)


def evaluation_splits(corpus: Corpus, config: Config) -> dict[str, Rows]:
    splits = {split: corpus.tokens(split) for split in ("val", "test")}
    return {split: evaluation_rows(tokens, config) for split, tokens in splits.items() if len(tokens) > 1}


def evaluation_fingerprint(splits: dict[str, Rows]) -> str:
    """Hashes the tokens to be predicted. Two losses are comparable only if these hashes are equal."""
    return hashlib.sha256(b"".join(targets[targets >= 0].tobytes() for _, targets in splits.values())).hexdigest()[:16]
