"""From a config to the run that it names: its tokens, its identity and its folder."""

from collections.abc import Iterable
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

from mini_transformer.config.schema import Config
from mini_transformer.console import warn
from mini_transformer.data.cache import Corpus, prepare
from mini_transformer.errors import InputError
from mini_transformer.model.format_1 import format_1_digest
from mini_transformer.model.revisions import revisions_of
from mini_transformer.model.variants import Variants
from mini_transformer.storage.files import file_hash
from mini_transformer.storage.folder import RunFolder, find_run
from mini_transformer.storage.identity import Identity, run_name, run_prefix


def weights_file(run: str) -> Path:
    folder = RunFolder(run)
    if not folder.about or not (path := folder.path / "model.safetensors").is_file():
        raise InputError(f"init_from={run} has no final model. Choose a run that has finished.")
    return path


def corpus_for(config: Config, stored: Iterable[RunFolder]) -> Corpus:
    """`stored` are runs that this one may go on from. If format 1 read their text otherwise, it is read so again."""
    theirs = set()
    for folder in stored if config.data.read_as_format_1 is None else ():
        with suppress(InputError):
            theirs |= {folder.identity.data} if folder.config.data.read_as_format_1 else set()
    for as_format_1 in (False, True) if theirs else ():
        with suppress(InputError):
            corpus = prepare(replace(config, data=replace(config.data, read_as_format_1=as_format_1)))
            if corpus.meta["fingerprint"] in theirs:
                if as_format_1:
                    warn(
                        "This text is now read differently, but stored runs go on with the tokens that they had. "
                        "To start afresh on the new reading, add data.read_as_format_1=false."
                    )
                return corpus
    return prepare(config)


def resumable(config: Config, parent: Path) -> list[RunFolder]:
    """The stored runs that `config` may mean, before its text has been read."""
    if config.run_dir:
        return [] if config.overwrite else [RunFolder(config.run_dir)]
    folders = [RunFolder(path) for path in parent.glob(f"{run_prefix(config)}-*")]
    found = []
    for folder in folders:
        with suppress(InputError):
            found += [] if folder.ended or folder.differences(config, folder.identity) else [folder]
    return found


def identify(config: Config, corpus: Corpus, variants: Variants) -> Identity:
    return Identity(
        data=corpus.meta["fingerprint"],
        tokenizer=corpus.meta["tokenizer"],
        variant=variants.code.digest if variants.code else None,
        revisions=revisions_of(variants.classes),
        init_from=file_hash(weights_file(config.init_from))[:16] if config.init_from else None,
        format_1_variant=format_1_digest(variants.classes) if variants.code else None,
    )


def resolved(config: Config, corpus: Corpus, variants: Variants) -> Config:
    """A copy that means the same from any working folder."""
    config = deepcopy(config)
    if config.init_from:
        config.tokenizer = RunFolder(config.init_from).config.tokenizer
    if config.tokenizer.kind != "bpe":
        config.tokenizer.vocab_size = corpus.meta["vocab_size"]
    config.data.read_as_format_1 = corpus.read_as_format_1
    if variants.code:
        config.ffn.module = variants.code.module
    paths = [(config, "init_from"), *((config.data, key) for key in ("path", "val_path", "test_path", "cache_dir"))]
    for section, key in [*paths, (config.data, "hub"), (config.tokenizer, "name")]:
        if value := getattr(section, key):
            path = Path(value).expanduser().absolute()
            if key not in ("hub", "name") or path.exists():  # those two may be ids on the Hub
                setattr(section, key, str(path))
    return config


def settle(config: Config, identity: Identity, parent: Path) -> RunFolder:
    """The run's folder. Settles in `config` what was left to it: a stored run keeps the evaluation that it had."""
    found = RunFolder(config.run_dir) if config.run_dir else find_run(parent, config, identity)
    if config.train.eval_by_context is None:
        stored = (
            found
            and not config.overwrite
            and (found.path / "config.yaml").exists()
            and (found.path / "run.json").exists()
        )
        config.train.eval_by_context = found.config.train.eval_by_context if found and stored else False
    return found or RunFolder(parent / run_name(config, identity))
