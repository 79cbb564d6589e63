"""From a config to the run that it names: its tokens, its identity and its folder."""

import itertools
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from mini_transformer.compat.earlier_text import corpus_of_stored_runs
from mini_transformer.compat.format_1_digest import format_1_digest
from mini_transformer.config.checks import changed
from mini_transformer.config.schema import Config, editable
from mini_transformer.data.cache import Corpus, prepare
from mini_transformer.errors import InputError
from mini_transformer.storage.files import file_hash
from mini_transformer.storage.folder import RunFolder, find_run
from mini_transformer.storage.identity import Identity, run_name, run_prefix
from mini_transformer.training.replay import first_witness
from mini_transformer.variants.lookup import Variants
from mini_transformer.variants.revisions import revisions_of

PATH_KEYS = "init_from", "data.path", "data.val_path", "data.test_path", "data.cache_dir"
PATH_OR_HUB_ID_KEYS = "data.hub", "tokenizer.name"


def weights_file(run: str) -> Path:
    folder = RunFolder(run)
    folder.validate()
    path = folder.path / "model.safetensors"
    if not path.is_file():
        raise InputError(f"init_from={run} has no final model. Choose a run that has finished.")
    return path


def corpus_for(config: Config, stored: Iterable[RunFolder]) -> Corpus:
    """`stored` are runs that this one may go on from. If their text was read otherwise, it is read so again."""
    return corpus_of_stored_runs(config, stored) or prepare(config)


def resumable(config: Config, parent: Path) -> list[RunFolder]:
    """The stored runs that `config` may mean, before its text has been read."""
    if config.run_dir:
        return [] if config.overwrite else [RunFolder(config.run_dir)]
    found = []
    for folder in map(RunFolder, parent.glob(f"{run_prefix(config)}-*")):
        with suppress(InputError):
            if not folder.ended and not folder.differences(config, folder.identity):
                found.append(folder)
    return found


def identify(config: Config, corpus: Corpus, variants: Variants) -> Identity:
    return Identity(
        data=corpus.meta["fingerprint"],
        tokenizer=corpus.meta["tokenizer"],
        variant=variants.code.digest if variants.code else None,
        revisions=revisions_of(variants.classes),
        init_from=file_hash(weights_file(config.init_from))[:16] if config.init_from else None,
        format_1_variant=format_1_digest(variants.classes) if variants.code else None,
        format_2_variant=variants.code.format_2_digest if variants.code else None,
        witness=first_witness(config, corpus.meta["vocab_size"], variants),
    )


def resolved(config: Config, corpus: Corpus, variants: Variants) -> Config:
    """A config that means the same from any working folder."""
    config = editable(config)
    if config.init_from:
        config.tokenizer = editable(RunFolder(config.init_from).config.tokenizer)
    if config.tokenizer.kind != "bpe":
        config.tokenizer.vocab_size = corpus.meta["vocab_size"]
    config.data = replace(config.data, **corpus.reading)
    config.ffn.init = config.ffn.init or "standard"
    if variants.code:
        config.ffn.module = variants.code.module
    absolute = {}
    for key in (*PATH_KEYS, *PATH_OR_HUB_ID_KEYS):
        if value := attrgetter(key)(config):
            path = Path(value).expanduser().absolute()
            if key in PATH_KEYS or path.exists():
                absolute[key] = str(path)
    return changed(config, absolute)


def resolve_run_folder(
    config: Config, identity: Identity, parent: Path, replays: Callable[[RunFolder], bool]
) -> tuple[Config, RunFolder]:
    """The run's folder, and its config with the way of evaluating filled in. A stored run keeps the one it had."""
    found = RunFolder(config.run_dir) if config.run_dir else find_run(parent, config, identity, replays)
    if config.train.eval_by_context is None:
        by_context = False
        if found and found.is_claimed and not config.overwrite:
            by_context = bool(found.config.train.eval_by_context)
        config = changed(config, {"train.eval_by_context": by_context})
    return config, RunFolder(found.path if found else _new_folder(parent / run_name(config, identity)))


def _new_folder(named: Path) -> Path:
    """A run of the same source and settings that does not replay keeps its folder, and the new one gets a number."""
    numbered = (named.with_name(f"{named.name}-{number}") for number in itertools.count(2))
    return next(path for path in itertools.chain([named], numbered) if not _holds_a_users_variant(RunFolder(path)))


def _holds_a_users_variant(folder: RunFolder) -> bool:
    return folder.is_claimed and folder.identity.witness is not None
