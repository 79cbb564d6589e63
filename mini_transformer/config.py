"""The typed config of a run, and the checks that need neither data nor torch.

A field without a default gets its value from a preset under configs/.
"""

import hashlib
import json
import math
from dataclasses import asdict, dataclass, field
from fractions import Fraction
from typing import Any

from mini_transformer.errors import InputError, unknown

MAX_VOCAB = 2**20


@dataclass(kw_only=True)
class FFNConfig:
    name: str = "gelu"
    module: str | None = None  # a module name or .py file that registers the user's own variants
    ratio: Any = 4  # a number, a fraction such as "8/3", or a list with one for each layer
    match: str = "params"
    hidden: int | None = None
    multiple_of: int | None = None  # None: the coarsest of 64, 8 and 1 that matches within 1%
    bias: bool | None = None  # None: arch.bias
    dropout: float | None = None  # on the FFN's output; None: model.dropout
    shared: bool = False  # one FFN serves every layer
    expert: str = "swiglu"  # this and the next three are for ffn=moe
    experts: int = 4
    top_k: int = 2
    balance: float = 0.001


@dataclass(kw_only=True)
class ModelConfig:
    d_model: int
    n_layers: int
    n_heads: int
    context: int
    dropout: float = 0.0


@dataclass(kw_only=True)
class ArchConfig:
    norm: str
    position: str
    qk_norm: bool
    tie_embeddings: bool
    bias: bool
    init: str
    parallel: bool = False  # attention and FFN both read the block's input


@dataclass(kw_only=True)
class DataConfig:
    path: str | None = None
    val_path: str | None = None
    test_path: str | None = None
    hub: str | None = None
    subset: str | None = None  # the Hub dataset's configuration
    column: str = "text"
    lines: bool = False  # rows are the lines of one document
    encoding: str = "utf-8"
    max_tokens: int | None = None  # in each split
    val_fraction: float = 0.05
    test_fraction: float = 0.05
    cache_dir: str | None = None  # None: mini-transformer under $XDG_CACHE_HOME or ~/.cache


@dataclass(kw_only=True)
class TokenizerConfig:
    kind: str
    vocab_size: int | None = None
    name: str | None = None  # a Hub id or a tokenizer.json; setting it selects kind=pretrained


@dataclass(kw_only=True)
class OptimConfig:
    name: str
    lr: float
    warmup: float = 0.05  # steps, or below 1 a fraction of the run
    schedule: str = "wsd"
    decay: float = 0.5  # the fraction of the run over which wsd decays
    final_lr: float = 0.0  # as a fraction of lr
    beta1: float = 0.9
    beta2: float = 0.95
    momentum: float = 0.9  # Muon's
    weight_decay: float = 0.0
    clip: float = 1.0
    adaptive_clip: bool = False
    skip_spikes: bool = False
    z_loss: float = 0.0


@dataclass(kw_only=True)
class TrainConfig:
    steps: int = 500
    batch_size: int = 8
    micro_batch_size: int | None = None  # None: a process's whole share of the batch
    eval_every: int = 100  # 0: at the end only
    eval_tokens: int | None = None  # None: 256 contexts; 0: the whole split
    checkpoint_every: int = 250  # 0: when stopped and at the end only
    activation_checkpointing: bool = False
    diagnostics: bool = True


@dataclass(kw_only=True)
class WandbConfig:
    mode: str = "disabled"
    project: str = "mini-transformer"
    group: str | None = None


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
    seed: int = 0
    device: str = "auto"
    precision: str = "auto"
    compile: str = "auto"
    run_dir: str | None = None
    overwrite: bool = False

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
    def ffn_bias(self) -> bool:
        return self.arch.bias if self.ffn.bias is None else self.ffn.bias

    @property
    def ffn_dropout(self) -> float:
        return self.model.dropout if self.ffn.dropout is None else self.ffn.dropout

    @property
    def tokens_per_step(self) -> int:
        return self.train.batch_size * self.model.context


CHOICES = {
    "ffn.match": ("params", "flops", "none"),
    "arch.norm": ("rmsnorm", "layernorm"),
    "arch.position": ("rotary", "learned"),
    "arch.init": ("fan_in", "gpt2"),
    "tokenizer.kind": ("bpe", "char", "bytes", "pretrained"),
    "optim.name": ("muon", "adamw"),
    "optim.schedule": ("wsd", "cosine", "constant"),
    "precision": ("auto", "fp32", "bf16", "fp16"),
    "compile": ("auto", "true", "false"),
    "wandb.mode": ("disabled", "offline", "online"),
}
# No number may be negative. Beyond that:
POSITIVE = (
    "ffn.hidden ffn.multiple_of ffn.experts ffn.top_k model.d_model model.n_layers model.n_heads model.context "
    "data.max_tokens data.val_fraction tokenizer.vocab_size train.steps train.batch_size train.micro_batch_size"
)
BELOW_ONE = "ffn.dropout model.dropout optim.beta1 optim.beta2 optim.momentum"
AT_MOST = {
    "tokenizer.vocab_size": MAX_VOCAB,
    "model.n_layers": 1024,
    "model.d_model": 2**20,
    "ffn.hidden": 2**30,
    "ffn.experts": 1024,
    "optim.decay": 1,
    "optim.final_lr": 1,
    "seed": 2**32 - 1,
}
# Keys that do not decide the result. Data and tokenizer are stood for by the tokens, ffn.module by the source.
INCIDENTAL = (
    *("data.", "tokenizer.", "wandb.", "ffn.module", "device", "compile", "run_dir", "overwrite"),
    *("train.micro_batch_size", "train.eval_every", "train.checkpoint_every"),
    *("train.activation_checkpointing", "train.diagnostics"),
)


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested dicts as one dict with dotted keys."""
    flat = {}
    for key, value in tree.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value})
    return flat


def decisive(config: Config) -> dict[str, Any]:
    """The settings that decide a run's result."""
    settings = {key: value for key, value in flatten(asdict(config)).items() if not key.startswith(INCIDENTAL)}
    ratios = config.ratios
    return settings | {"ffn.ratio": ratios[0] if len(set(ratios)) == 1 else ratios}


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def derive_seed(*parts: object) -> int:
    """A seed that depends on its parts alone, such as (seed, parameter name)."""
    return int(digest(*parts)[:15], 16)


def validate(config: Config) -> None:
    for key, value in flatten(asdict(config)).items():
        if key in CHOICES and value not in CHOICES[key]:
            raise unknown(key, value, CHOICES[key])
        if value == "":
            raise InputError(f"{key} is empty. Give it a value, or leave it out.")
        if not isinstance(value, int | float):
            continue
        if value <= 0 and key in POSITIVE.split():
            raise InputError(f"{key}={value} must be above 0.")
        if not 0 <= value < math.inf:
            raise InputError(f"{key}={value} must be a finite number, 0 or more.")
        if value >= 1 and key in BELOW_ONE.split():
            raise InputError(f"{key}={value} must be below 1.")
        if value > AT_MOST.get(key, math.inf):
            raise InputError(f"{key}={value} is past the limit of {AT_MOST[key]:,}.")

    model, ffn, data, tokenizer = config.model, config.ffn, config.data, config.tokenizer
    if model.d_model % model.n_heads:
        raise InputError(f"model.d_model={model.d_model} must be a multiple of model.n_heads={model.n_heads}.")
    if config.arch.position == "rotary" and model.d_model // model.n_heads % 2:
        raise InputError(
            f"Rotary positions need an even head width, but model.d_model={model.d_model} over "
            f"model.n_heads={model.n_heads} is odd. Change either, or set arch.position=learned."
        )
    if len(set(config.ratios)) > 1 and ffn.shared:
        raise InputError("ffn.shared=true has one FFN, so ffn.ratio cannot differ between layers.")
    if ffn.top_k > ffn.experts:
        raise InputError(f"ffn.top_k={ffn.top_k} cannot be more than ffn.experts={ffn.experts}.")
    if data.path and data.hub:
        raise InputError(f"Both data.path and data.hub ({data.hub}) are set. Choose one source of text.")
    if data.val_fraction + data.test_fraction >= 1:
        raise InputError("data.val_fraction and data.test_fraction leave nothing to train on. Lower them.")
    if tokenizer.kind == "bpe" and (tokenizer.vocab_size or 0) < 257:
        raise InputError("tokenizer.vocab_size must be at least 257 for BPE: every byte, and end-of-text.")
    if (tokenizer.kind == "pretrained") != bool(tokenizer.name):
        raise InputError("tokenizer=pretrained and tokenizer.name (a Hub id or a tokenizer.json) go together.")
