"""Settings that a config has, and that its run will not read. Nothing here imports torch."""

from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter

from mini_transformer.config.compose import presets
from mini_transformer.config.schema import BUILT_IN_OPTIMIZERS, Config, DataConfig, schema_defaults
from mini_transformer.console import warn
from mini_transformer.data.documents import has_columns
from mini_transformer.data.sources import local_files
from mini_transformer.data.tokenizer import BYTE_VOCAB
from mini_transformer.errors import InputError, Note


def warn_of_unused_settings(config: Config) -> None:
    for text in unused_settings(config):
        warn(text)


def unused_settings(config: Config) -> Iterator[Note]:
    """Each note's code is the key."""
    optim, steps = config.optim, config.train.steps
    if optim.warmup > steps:
        fact = f"optim.warmup={optim.warmup:g} is longer than train.steps={steps}, so the LR never peaks."
        yield Note("optim.warmup", fact)
    for keys, reason in _without_effect(config):
        for key in keys:
            if (value := attrgetter(key)(config)) != schema_defaults(Config)[key]:
                yield Note(key, f"{key}={value} has no effect {reason}.")


def _without_effect(config: Config) -> Iterator[tuple[list[str], str]]:
    """Keys that are not read in this config, and why."""
    ffn, optim = config.ffn, config.optim
    if set(ffn.layers or [ffn.name]) <= set(presets("ffn", None)) - {"moe"}:  # a user's variant may read any `ffn` key
        yield ["ffn.expert", "ffn.experts", "ffn.top_k", "ffn.balance"], "without ffn=moe"
    if ffn.hidden:
        yield ["ffn.ratio", "ffn.multiple_of"], f"on the width, since ffn.hidden={ffn.hidden} gives it"
    if optim.name != "muon":
        yield ["optim.momentum"], "without Muon"
    if optim.name not in BUILT_IN_OPTIMIZERS:
        yield ["optim.beta1", "optim.beta2"], f"on optim.name={optim.name}, which takes its settings from optim.options"
    if optim.schedule != "wsd":
        yield ["optim.decay"], f"with optim.schedule={optim.schedule}"
    if optim.schedule == "constant":
        yield ["optim.final_lr"], "with optim.schedule=constant"
    if config.tokenizer.kind == "bytes" and config.tokenizer.vocab_size != BYTE_VOCAB:
        yield ["tokenizer.vocab_size"], f"with tokenizer=bytes, which has {BYTE_VOCAB} tokens"
    if not config.data.hub:
        yield ["data.subset", "data.revision"], "without data.hub"
    if config.data.column != DataConfig.column and _is_plain_text(config.data):
        yield ["data.column"], "on plain text, which has no columns"


def _is_plain_text(data: DataConfig) -> bool:
    with suppress(InputError):  # reading the text will say what is wrong
        paths = filter(None, (data.path, data.val_path, data.test_path))
        return not data.hub and not any(has_columns(file) for path in paths for file in local_files(path))
    return False
