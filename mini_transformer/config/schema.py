"""The typed config of a run, and the checks of it that need neither data nor torch.

A field without a default gets its value from a preset under configs/.
"""

import hashlib
import json
from copy import deepcopy
from dataclasses import MISSING as NO_DEFAULT
from dataclasses import dataclass, field, fields, is_dataclass
from difflib import SequenceMatcher
from fractions import Fraction
from functools import cache, reduce
from operator import attrgetter
from typing import Annotated, Any, Literal, TypeVar

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from mini_transformer.errors import InputError, unknown

MAX_VOCAB = 2**20
MATCH_TOLERANCE = 0.05  # an FFN whose size is further from its target than this is not matched
NEAR = 0.7  # how like a key an unknown one must be, for that key to be suggested
MISSING = "???"  # in a preset, a value that the user must give
Text = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(gt=0)]
Whole = Annotated[int, Field(ge=0)]
Amount = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Rate = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Switch = Literal["auto", "true", "false"]
# The parts beside the FFN that a user may register, each with the key that chooses it.
PART_KEYS = {"norm": "arch.norm", "attention": "arch.attention", "optimizer": "optim.name"}
BUILT_IN_OPTIMIZERS = ("muon", "adamw")
OPTIONS = ("ffn.options", "optim.options")  # the keys below these are the user's own, and not the schema's
Settings = dict[str, Any]  # a dotted key with its value, or a group with the name of a preset
T = TypeVar("T")
GROUPS = ("model", "arch", "data", "tokenizer", "optim", "experiment")
BYTE_VOCAB = 257  # every byte, and end-of-text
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


@dataclass(kw_only=True)
class FFNConfig:
    name: Text = "gelu"
    module: list[Text] | Text | None = None  # modules or .py files that register the user's own parts and scores
    ratio: Any = 4  # a number, a fraction such as "8/3", or a list with one for each layer
    match: Literal["params", "flops", "none"] = "params"
    hidden: Annotated[Count, Field(le=2**30)] | None = None
    multiple_of: Count | None = None  # None: the coarsest of 64, 8 and 1 that matches within 1%
    gain: Positive = 1.0  # the block computes ffn(gain * x) / gain
    bias: bool | None = None  # None: arch.bias
    dropout: Rate | None = None  # on the FFN's output; None: model.dropout
    hidden_dropout: Rate = 0.0
    init: Literal["standard", "own"] | None = None  # None: standard, unless the constructor's values are a design
    shared: bool = False  # one FFN serves every layer
    layers: list[str] | None = None  # a variant for each layer, in place of `name`
    options: dict[str, Any] = field(default_factory=dict)  # keyword arguments of the variant's __init__
    expert: Text = "swiglu"  # this and the next three are for ffn=moe
    experts: Annotated[Count, Field(le=1024)] = 4
    top_k: Count = 2
    balance: Amount = 0.001

    @property
    def modules(self) -> list[str]:
        return [self.module] if isinstance(self.module, str) else self.module or []

    @property
    def label(self) -> str:
        return "+".join(self.layers or [self.name])


@dataclass(kw_only=True)
class ModelConfig:
    d_model: Annotated[Count, Field(le=2**20)]
    n_layers: Annotated[Count, Field(le=1024)]
    n_heads: Count
    context: Count
    dropout: Rate = 0.0


@dataclass(kw_only=True)
class ArchConfig:
    norm: Text  # rmsnorm, layernorm, or a registered one
    position: Literal["rotary", "learned"]
    qk_norm: bool
    tie_embeddings: bool
    bias: bool
    init: Literal["fan_in", "gpt2", "local"]
    attention: Text = "standard"  # or a registered one
    parallel: bool = False  # attention and FFN both read the block's input
    macaron: bool = False  # half an FFN before attention and half after, at the same total size
    local_mixing: bool = False  # part of each FFN's input comes from the two positions before
    norm_position: Literal["pre", "post", "sandwich"] = "pre"
    base_width: Annotated[Count, Field(le=2**20)] | None = None  # turns muP on, relative to this d_model


@dataclass(kw_only=True)
class DataConfig:
    path: Text | None = None
    val_path: Text | None = None
    test_path: Text | None = None
    hub: Text | None = None
    subset: Text | None = None  # the Hub dataset's configuration
    revision: Text | None = None  # its branch, tag or commit; None: the latest
    column: Any = "text"  # or a list of columns to join
    lines: bool = False  # rows are the lines of one document
    encoding: Text = "utf-8"
    max_tokens: Count | None = None  # in each split
    val_fraction: Positive = 0.05
    test_fraction: Amount = 0.05
    cache_dir: Text | None = None  # None: mini-transformer under $XDG_CACHE_HOME or ~/.cache


@dataclass(kw_only=True)
class TokenizerConfig:
    kind: Literal["bpe", "char", "bytes", "pretrained"]
    vocab_size: Annotated[Count, Field(le=MAX_VOCAB)] | None = None
    name: Text | None = None  # a Hub id or a tokenizer.json; setting it selects kind=pretrained


@dataclass(kw_only=True)
class OptimConfig:
    name: Text  # muon, adamw, or a registered one
    lr: Amount
    warmup: Amount = 0.05  # steps, or below 1 a fraction of the run
    schedule: Literal["wsd", "cosine", "constant"] = "wsd"
    decay: Share = 0.5  # the fraction of the run over which wsd decays
    final_lr: Share = 0.0  # as a fraction of lr
    beta1: Rate = 0.9
    beta2: Rate = 0.95
    momentum: Rate = 0.9  # Muon's
    weight_decay: Amount = 0.0
    clip: Amount = 1.0
    adaptive_clip: bool = False
    skip_spikes: bool = False
    z_loss: Amount = 0.0
    options: dict[str, Any] = field(default_factory=dict)  # keyword arguments of one's own optimiser


@dataclass(kw_only=True)
class TrainConfig:
    steps: Annotated[Count, Field(le=10**9)] = 500
    batch_size: Count = 8
    micro_batch_size: Count | None = None  # None: a process's whole share of the batch
    eval_every: Whole = 100  # 0: at the end only
    eval_tokens: Whole | None = None  # None: 32,768; 0: the whole split
    checkpoint_every: Whole = 250  # 0: when stopped and at the end only
    activation_checkpointing: bool = False
    diagnostics: bool = True
    cuda_graph: Switch = "auto"
    deterministic: bool = True


@dataclass(kw_only=True)
class WandbConfig:
    mode: Literal["disabled", "offline", "online"] = "disabled"
    project: Text = "mini-transformer"
    group: Text | None = None


@dataclass(kw_only=True)
class Config:
    ffn: FFNConfig = field(default_factory=FFNConfig)
    model: ModelConfig
    arch: ArchConfig
    data: DataConfig = field(default_factory=DataConfig)
    tokenizer: TokenizerConfig
    optim: OptimConfig
    train: TrainConfig = field(default_factory=TrainConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    seed: Annotated[Whole, Field(le=2**32 - 1)] = 0
    device: Text = "auto"
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    compile: Switch = "auto"
    run_dir: Text | None = None
    overwrite: bool = False
    reuse: Literal["same_code", "any_code"] = "same_code"  # whether a stored run that other code made is accepted
    init_from: Text | None = None  # a run folder whose final weights this run starts from
    trust_code: bool = False  # a run folder given as the experiment may run its own code

    @property
    def ratios(self) -> list[float]:
        """The FFN's width ratio in each layer."""
        given = self.ffn.ratio if isinstance(self.ffn.ratio, list) else [self.ffn.ratio] * self.model.n_layers
        try:
            ratios = [float(Fraction(str(ratio))) for ratio in given]
        except (ValueError, ZeroDivisionError):
            ratios = []
        if len(ratios) != self.model.n_layers or not all(0 < ratio <= 1024 for ratio in ratios):
            raise InputError(
                f"ffn.ratio={self.ffn.ratio} must be a number above 0 and up to 1024 (4, 2.5, 8/3), "
                f"or a list of {self.model.n_layers} of them, one for each layer."
            )
        return ratios

    @property
    def ffns_per_layer(self) -> int:
        return 2 if self.arch.macaron else 1

    @property
    def ffn_bias(self) -> bool:
        return self.arch.bias if self.ffn.bias is None else self.ffn.bias

    @property
    def ffn_dropout(self) -> float:
        return self.model.dropout if self.ffn.dropout is None else self.ffn.dropout

    @property
    def tokens_per_step(self) -> int:
        return self.train.batch_size * self.model.context

    @property
    def tokens_per_run(self) -> int:
        return self.train.steps * self.tokens_per_step


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested dicts as one dict with dotted keys."""
    flat = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def unflatten(settings: Settings) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        *sections, last = key.split(".")
        reduce(lambda branch, section: branch.setdefault(section, {}), sections, tree)[last] = deepcopy(value)
    return tree


@cache
def schema_defaults(schema: type) -> Settings:
    """Every key of a schema, with MISSING where it has no default."""
    defaults: Settings = {}
    for part in fields(schema):
        if isinstance(part.type, type) and is_dataclass(part.type):
            defaults |= {f"{part.name}.{key}": value for key, value in schema_defaults(part.type).items()}
        elif part.default_factory is not NO_DEFAULT:
            defaults[part.name] = part.default_factory()
        else:
            defaults[part.name] = MISSING if part.default is NO_DEFAULT else part.default
    return defaults


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def derive_seed(*parts: object) -> int:
    """A seed that depends on its parts alone, such as (seed, parameter name)."""
    return int(digest(*parts)[:15], 16)


def checked(config: Config) -> Config:
    """Checks a config, and returns a copy that the caller's later edits cannot reach."""
    return changed(config, {})


def changed(config: Config, settings: Settings) -> Config:
    """Returns a checked copy with the given dotted keys set."""
    return from_settings({key: attrgetter(key)(config) for key in schema_defaults(Config)} | settings)


def from_settings(settings: Settings) -> Config:
    config = validated(Config, settings)
    _check_combinations(config)
    return config


def require_key(key: str, schema: type, prefix: str = "") -> None:
    """A key's last part says most about what was meant: `lr` and `train.lr` are both taken for `optim.lr`."""
    if key in schema_defaults(schema) or key.startswith(tuple(f"{options}." for options in OPTIONS)):
        return
    keys = [*schema_defaults(schema), *[*GROUPS, "ffn"] * (schema is Config)]

    def likeness(known: str) -> tuple[float, float]:
        last_parts = SequenceMatcher(None, key.rpartition(".")[2], known.rpartition(".")[2]).ratio()
        whole = SequenceMatcher(None, key, known).ratio()
        return max(last_parts, whole), whole

    nearest = max(keys, key=likeness)
    hint = f"Did you mean '{prefix}{nearest}'?" if likeness(nearest)[0] >= NEAR else "--help lists the main ones."
    raise InputError(f"Unknown key '{prefix}{key}'. {hint}")


def validated(schema: type[T], settings: Settings, prefix: str = "") -> T:
    """`prefix` is what the user puts before the schema's keys."""
    values = schema_defaults(schema) | settings  # type: ignore[arg-type]
    for key, value in values.items():
        require_key(key, schema, prefix)
        if isinstance(value, str) and value == MISSING:
            raise InputError(f"This config needs a value for {key}. Add {key}=...")
        if not key.startswith(OPTIONS):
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
    """TypeAdapter rejects config= for a dataclass, so it is wrapped in a list."""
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
    if tokenizer.kind == "bpe" and (tokenizer.vocab_size or 0) < BYTE_VOCAB:
        raise InputError(f"tokenizer.vocab_size must be at least {BYTE_VOCAB} for BPE: every byte, and end-of-text.")
    if (tokenizer.kind == "pretrained") != bool(tokenizer.name):
        raise InputError("tokenizer=pretrained and tokenizer.name (a Hub id or a tokenizer.json) go together.")
