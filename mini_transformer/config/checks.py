"""The checks of a config that need neither data nor torch."""

import math
from dataclasses import asdict
from functools import reduce

from mini_transformer.config.schema import MAX_VOCAB, Config, Settings, editable, flatten
from mini_transformer.errors import InputError, unknown

CHOICES = {
    "ffn.match": ("params", "flops", "none"),
    "ffn.init": ("standard", "own"),
    "arch.norm": ("rmsnorm", "layernorm"),
    "arch.position": ("rotary", "learned"),
    "arch.norm_position": ("pre", "post", "sandwich"),
    "arch.init": ("fan_in", "gpt2", "local"),
    "tokenizer.kind": ("bpe", "char", "bytes", "pretrained"),
    "optim.name": ("muon", "adamw"),
    "optim.schedule": ("wsd", "cosine", "constant"),
    "precision": ("auto", "fp32", "bf16", "fp16"),
    "compile": ("auto", "true", "false"),
    "train.cuda_graph": ("auto", "true", "false"),
    "wandb.mode": ("disabled", "offline", "online"),
}
# No number may be negative. Beyond that:
POSITIVE = (
    *("ffn.hidden", "ffn.multiple_of", "ffn.experts", "ffn.top_k", "arch.base_width", "tokenizer.vocab_size"),
    *("model.d_model", "model.n_layers", "model.n_heads", "model.context", "data.max_tokens", "data.val_fraction"),
    *("train.steps", "train.batch_size", "train.micro_batch_size"),
)
BELOW_ONE = "ffn.dropout", "ffn.hidden_dropout", "model.dropout", "optim.beta1", "optim.beta2", "optim.momentum"
AT_MOST = {
    "tokenizer.vocab_size": MAX_VOCAB,
    "model.n_layers": 1024,
    "model.d_model": 2**20,
    "arch.base_width": 2**20,
    "ffn.hidden": 2**30,
    "ffn.experts": 1024,
    "optim.decay": 1,
    "optim.final_lr": 1,
    "seed": 2**32 - 1,
}
MAX_EXPERTS_IN_ALL = 2**15


def checked(config: Config) -> Config:
    """A frozen copy of a config that is sound. Nothing can then change what it names."""
    return changed(config, {})


def changed(config: Config, settings: Settings) -> Config:
    """A checked, frozen copy with the given dotted keys set."""
    config = editable(config)
    for key, value in settings.items():
        *sections, name = key.split(".")
        if isinstance(section := reduce(getattr, sections, config), dict):  # ffn.options
            section[name] = value
        else:
            setattr(section, name, value)
    _check_values(config)
    _check_combinations(config)
    config.set_frozen(True)
    return config


def _check_values(config: Config) -> None:
    for key, value in flatten(asdict(config)).items():
        if key.startswith("ffn.options."):
            continue  # the variant's to judge
        if key in CHOICES and value is not None and value not in CHOICES[key]:
            raise unknown(key, value, CHOICES[key])
        if value == "":
            raise InputError(f"{key} is empty. Give it a value, or leave it out.")
        if not isinstance(value, int | float):
            continue
        if value <= 0 and key in POSITIVE:
            raise InputError(f"{key}={value} must be above 0.")
        if not 0 <= value < math.inf:
            raise InputError(f"{key}={value} must be a finite number, 0 or more.")
        if value >= 1 and key in BELOW_ONE:
            raise InputError(f"{key}={value} must be below 1.")
        if value > AT_MOST.get(key, math.inf):
            raise InputError(f"{key}={value} is past the limit of {AT_MOST[key]:,}.")


def _check_combinations(config: Config) -> None:
    model, ffn, data, tokenizer = config.model, config.ffn, config.data, config.tokenizer
    if model.d_model % model.n_heads:
        raise InputError(f"model.d_model={model.d_model} must be a multiple of model.n_heads={model.n_heads}.")
    if config.arch.position == "rotary" and model.d_model // model.n_heads % 2:
        raise InputError(
            f"Rotary positions need an even head width, but model.d_model={model.d_model} over "
            f"model.n_heads={model.n_heads} is odd. Change either, or set arch.position=learned."
        )
    if config.arch.init == "local" and config.arch.position != "rotary":
        raise InputError(
            "arch.init=local aims the heads through rotary positions. Set arch.position=rotary, or arch.init=fan_in."
        )
    if len(set(config.ratios)) > 1 and ffn.shared:
        raise InputError("ffn.shared=true has one FFN, so ffn.ratio cannot differ between layers.")
    if ffn.layers is not None and len(ffn.layers) != model.n_layers:
        raise InputError(
            f"ffn.layers names {len(ffn.layers)} variants, but model.n_layers={model.n_layers}. Give one for each."
        )
    if len(set(ffn.layers or ())) > 1 and ffn.shared:
        raise InputError("ffn.shared=true has one FFN, so ffn.layers cannot differ between layers.")
    moe_layers = 1 if ffn.shared else (ffn.layers or [ffn.name] * model.n_layers).count("moe") * config.ffns_per_layer
    experts = ffn.options.get("experts", ffn.experts)
    if isinstance(experts, int | float) and moe_layers * experts > MAX_EXPERTS_IN_ALL and moe_layers > 1:
        raise InputError(
            f"{experts:,} experts in each of {moe_layers:,} FFNs are past the limit of {MAX_EXPERTS_IN_ALL:,} in all."
        )
    if config.arch.parallel and config.arch.norm_position == "post":
        raise InputError("arch.parallel=true has no place for the norms of arch.norm_position=post. Choose one.")
    if config.arch.parallel and config.arch.macaron:
        raise InputError("arch.macaron=true runs attention between two FFNs, so it cannot be arch.parallel=true.")
    if config.arch.local_mixing and model.d_model < 4:
        raise InputError("arch.local_mixing=true moves quarters of the channels, so model.d_model must be 4 or more.")
    if data.path and data.hub:
        raise InputError(f"Both data.path and data.hub ({data.hub}) are set. Choose one source of text.")
    if data.val_fraction + data.test_fraction >= 1:
        raise InputError("data.val_fraction and data.test_fraction leave nothing to train on. Lower them.")
    if tokenizer.kind == "bpe" and (tokenizer.vocab_size or 0) < 257:
        raise InputError("tokenizer.vocab_size must be at least 257 for BPE: every byte, and end-of-text.")
    if (tokenizer.kind == "pretrained") != bool(tokenizer.name):
        raise InputError("tokenizer=pretrained and tokenizer.name (a Hub id or a tokenizer.json) go together.")
