"""The checks of a config that need neither data nor torch."""

from functools import cache
from operator import attrgetter
from typing import Any, TypeVar

from pydantic import ConfigDict, TypeAdapter, ValidationError

from mini_transformer.config.schema import MISSING, Config, Settings, schema_defaults, unflatten
from mini_transformer.errors import InputError, unknown

T = TypeVar("T")
GROUPS = ("model", "arch", "data", "tokenizer", "optim", "experiment")
MAX_EXPERTS_IN_ALL = 2**15
# By pydantic's name for the fault.
FAULTS = {
    "greater_than": "must be above {gt:g}",
    "greater_than_equal": "must be {ge:g} or more",
    "less_than": "must be below {lt:g}",
    "less_than_equal": "is past the limit of {le:,.0f}",
    "finite_number": "must be a finite number",
    "string_too_short": "is empty. Give it a value, or leave it out",
}


def checked(config: Config) -> Config:
    """A frozen copy of a config that is sound. Nothing can then change what it names."""
    return changed(config, {})


def changed(config: Config, settings: Settings) -> Config:
    """A checked, frozen copy with the given dotted keys set."""
    return from_settings({key: attrgetter(key)(config) for key in schema_defaults(Config)} | settings)


def from_settings(settings: Settings) -> Config:
    config = validated(Config, settings)
    _check_combinations(config)
    config.set_frozen(True)
    return config


def require_key(key: str, schema: type, prefix: str = "") -> None:
    keys = schema_defaults(schema)
    if key not in keys and not key.startswith("ffn.options."):
        raise unknown("key", prefix + key, [prefix + known for known in keys] + [*GROUPS, "ffn"] * (schema is Config))


def validated(schema: type[T], settings: Settings, prefix: str = "") -> T:
    """`prefix` is what the user puts before the schema's keys."""
    values = schema_defaults(schema) | settings  # type: ignore[arg-type]
    for key, value in values.items():
        require_key(key, schema, prefix)
        if isinstance(value, str) and value == MISSING:
            raise InputError(f"This config needs a value for {key}. Add {key}=...")
        if not key.startswith("ffn.options"):  # those are the variant's to judge
            values[key] = _as_meant(value)
    try:
        return _adapter(schema).validate_python([unflatten(values)])[0]  # type: ignore[arg-type]
    except ValidationError as error:
        fault = error.errors()[0]
        key = prefix + ".".join(part for part in fault["loc"][1:3] if isinstance(part, str))
        if fault["type"] == "literal_error":
            raise unknown(key, fault["input"], fault["ctx"]["expected"].split("'")[1::2]) from None
        template = FAULTS.get(fault["type"], "is not valid: {msg}")
        reason = template.format(**fault.get("ctx", {}) | {"msg": fault["msg"]})
        raise InputError(f"{key}={fault['input']} {reason}.") from None


def _as_meant(value: Any) -> Any:
    """`1e3` is a whole number, and `true` is a word, so that it cannot pass for 1."""
    if isinstance(value, bool):
        return str(value).lower()
    return int(value) if isinstance(value, float) and value.is_integer() else value


@cache
def _adapter(schema: type) -> TypeAdapter:
    """Of a list, since a dataclass on its own takes no settings."""
    return TypeAdapter(list[schema], config=ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True))  # type: ignore[valid-type]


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
