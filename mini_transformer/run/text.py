"""The tokens to evaluate a stored run on: its own, or those of another text."""

from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np

from mini_transformer.config.checks import changed
from mini_transformer.config.schema import Config, Settings
from mini_transformer.data.batches import Rows, evaluation_fingerprint, evaluation_rows, evaluation_splits
from mini_transformer.data.cache import SPLITS, Corpus, prepare
from mini_transformer.errors import InputError
from mini_transformer.storage.folder import RunFolder

SOURCE_KEYS = ("data.path", "data.hub", "data.subset", "data.revision", "data.val_path", "data.test_path")


def _corpus(run: RunFolder, changes: Settings) -> Corpus:
    """With the run's own tokenizer where the text or the tokenizer's source may not give it again."""
    config: Config = run.config
    if config.data.cache_dir and not Path(config.data.cache_dir).is_dir():
        changes = {"data.cache_dir": None} | changes
    if config.init_from or config.tokenizer.name or any(key in changes for key in SOURCE_KEYS):
        changes = changes | {"init_from": str(run.path)}
    return prepare(changed(config, changes))


def _is_own(run: RunFolder, corpus: Corpus) -> bool:
    """Whether the run held these tokens out. After another split of the same text, it may have trained on them."""
    if run.result is None:
        return corpus.meta["fingerprint"] == run.inputs.data
    return evaluation_fingerprint(evaluation_splits(corpus, run.config)) == run.result.data["eval_fingerprint"]


def own_rows(run: RunFolder) -> dict[str, Rows]:
    """The inputs and targets that the run was evaluated on, by split."""
    try:
        corpus = _corpus(run, {})
    except InputError as error:
        raise InputError(f"{run.path} needs its text to be evaluated. {error}") from None
    if not _is_own(run, corpus):
        raise InputError(
            f"The text of {run.path} no longer gives the tokens that it was evaluated on. Restore the text, or give "
            "held-out text as data.test_path."
        )
    return evaluation_splits(corpus, run.config)


def rows_of_text(run: RunFolder, changes: Settings) -> tuple[dict[str, Rows], bool]:
    """For other `data.` settings, and whether they give the run's own text. Other text is all held out."""
    if {"data.path", "data.hub"} & set(changes):
        changes = dict.fromkeys(SOURCE_KEYS) | changes
    files = {split: path for split in ("val", "test") if (path := changes.get(f"data.{split}_path"))}
    with suppress(InputError) if files else nullcontext():  # a held-out file does not need the run's own text
        corpus = _corpus(run, changes)
        if _is_own(run, corpus):
            return evaluation_splits(corpus, run.config), True
    if not files:
        return dict.fromkeys(("val", "test"), _all_rows(corpus, run.config)), False
    alone = changes | dict.fromkeys(SOURCE_KEYS)
    rows = {split: _all_rows(_corpus(run, alone | {"data.path": path}), run.config) for split, path in files.items()}
    return dict.fromkeys(("val", "test"), next(iter(rows.values()))) | rows, False


def _all_rows(corpus: Corpus, config: Config) -> Rows:
    tokens = np.concatenate([corpus.tokens(split) for split in SPLITS])
    if len(tokens) < 2:
        raise InputError("Too little text: a loss needs at least two tokens.")
    return evaluation_rows(tokens, config)
