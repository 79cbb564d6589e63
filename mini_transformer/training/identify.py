"""From a config to the run that it names: its identity, and its folder."""

import hashlib
from copy import deepcopy
from pathlib import Path

from mini_transformer.config.schema import Config
from mini_transformer.data.cache import Corpus
from mini_transformer.errors import InputError
from mini_transformer.model.format_1 import format_1_digest
from mini_transformer.model.revisions import revisions_of
from mini_transformer.model.variants import Variants
from mini_transformer.storage.folder import RunFolder, find_run
from mini_transformer.storage.identity import Identity, run_name


def weights_file(run: str) -> Path:
    folder = RunFolder(run)
    if not folder.about or not (path := folder.path / "model.safetensors").is_file():
        raise InputError(f"init_from={run} has no final model. Choose a run that has finished.")
    return path


def identify(config: Config, corpus: Corpus, variants: Variants) -> Identity:
    weights = None
    if config.init_from:
        with weights_file(config.init_from).open("rb") as file:
            weights = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return Identity(
        data=corpus.meta["fingerprint"],
        tokenizer=corpus.meta["tokenizer"],
        variant=variants.code.digest if variants.code else None,
        revisions=revisions_of(variants.classes),
        init_from=weights,
        format_1_variant=format_1_digest(variants.classes) if variants.code else None,
    )


def resolved(config: Config, corpus: Corpus, variants: Variants) -> Config:
    """A copy that means the same from any working folder."""
    config = deepcopy(config)
    if config.init_from:
        config.tokenizer = RunFolder(config.init_from).config.tokenizer
    if config.tokenizer.kind != "bpe":
        config.tokenizer.vocab_size = corpus.meta["vocab_size"]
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
