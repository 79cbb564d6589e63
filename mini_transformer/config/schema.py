"""The typed config of a run.

A field without a default gets its value from a preset under configs/.
"""

import hashlib
import json
from copy import deepcopy
from dataclasses import FrozenInstanceError, dataclass, field
from fractions import Fraction
from typing import Any, TypeVar

from mini_transformer.errors import InputError

MAX_VOCAB = 2**20
Settings = dict[str, Any]  # a dotted key with its value, or a group with the name of a preset


class Section:
    """A config, or a part of one. It can be edited until `checks.checked` has frozen it."""

    _frozen = False

    def __setattr__(self, key: str, value: object) -> None:
        if self._frozen:
            raise FrozenInstanceError(f"Cannot set {key}: this config has been checked. Change a copy of it.")
        super().__setattr__(key, value)

    def set_frozen(self, frozen: bool) -> None:
        vars(self)["_frozen"] = frozen
        for value in vars(self).values():
            if isinstance(value, Section):
                value.set_frozen(frozen)


SectionT = TypeVar("SectionT", bound=Section)


def editable(section: SectionT) -> SectionT:
    """A copy that may be changed."""
    section = deepcopy(section)
    section.set_frozen(False)
    return section


@dataclass(kw_only=True)
class FFNConfig(Section):
    name: str = "gelu"
    module: str | None = None  # a module name or .py file that registers the user's own variants
    ratio: Any = 4  # a number, a fraction such as "8/3", or a list with one for each layer
    match: str = "params"
    hidden: int | None = None
    multiple_of: int | None = None  # None: the coarsest of 64, 8 and 1 that matches within 1%
    bias: bool | None = None  # None: arch.bias
    dropout: float | None = None  # on the FFN's output; None: model.dropout
    hidden_dropout: float = 0.0
    init: str | None = None  # own keeps the constructor's values; None: standard, unless those are part of a design
    shared: bool = False  # one FFN serves every layer
    layers: list[str] | None = None  # a variant for each layer, in place of `name`
    options: dict[str, Any] = field(default_factory=dict)  # keyword arguments of the variant's __init__
    expert: str = "swiglu"  # this and the next three are for ffn=moe
    experts: int = 4
    top_k: int = 2
    balance: float = 0.001

    @property
    def label(self) -> str:
        return "+".join(self.layers or [self.name])


@dataclass(kw_only=True)
class ModelConfig(Section):
    d_model: int
    n_layers: int
    n_heads: int
    context: int
    dropout: float = 0.0


@dataclass(kw_only=True)
class ArchConfig(Section):
    norm: str
    position: str
    qk_norm: bool
    tie_embeddings: bool
    bias: bool
    init: str
    parallel: bool = False  # attention and FFN both read the block's input
    macaron: bool = False  # half an FFN before attention and half after, at the same total size
    local_mixing: bool = False  # part of each FFN's input comes from the two positions before
    norm_position: str = "pre"
    base_width: int | None = None  # turns muP on, relative to this d_model


@dataclass(kw_only=True)
class DataConfig(Section):
    path: str | None = None
    val_path: str | None = None
    test_path: str | None = None
    hub: str | None = None
    subset: str | None = None  # the Hub dataset's configuration
    column: Any = "text"  # or a list of columns to join
    lines: bool = False  # rows are the lines of one document
    encoding: str = "utf-8"
    max_tokens: int | None = None  # in each split
    val_fraction: float = 0.05
    test_fraction: float = 0.05
    cache_dir: str | None = None  # None: mini-transformer under $XDG_CACHE_HOME or ~/.cache
    read_as_format_1: bool | None = None  # None: only for a stored run or study that needs it
    split_copies: bool | None = None  # lets a document's copies fall in different splits; None: as above


@dataclass(kw_only=True)
class TokenizerConfig(Section):
    kind: str
    vocab_size: int | None = None
    name: str | None = None  # a Hub id or a tokenizer.json; setting it selects kind=pretrained


@dataclass(kw_only=True)
class OptimConfig(Section):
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
class TrainConfig(Section):
    steps: int = 500
    batch_size: int = 8
    micro_batch_size: int | None = None  # None: a process's whole share of the batch
    eval_every: int = 100  # 0: at the end only
    eval_tokens: int | None = None  # None: 32,768; 0: the whole split
    eval_by_context: bool | None = None  # evaluate as format 1 did; None: only where a stored run or study did
    checkpoint_every: int = 250  # 0: when stopped and at the end only
    activation_checkpointing: bool = False
    diagnostics: bool = True
    cuda_graph: str = "auto"
    deterministic: bool = True


@dataclass(kw_only=True)
class WandbConfig(Section):
    mode: str = "disabled"
    project: str = "mini-transformer"
    group: str | None = None


@dataclass(kw_only=True)
class Config(Section):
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
    init_from: str | None = None  # a run folder whose final weights this run starts from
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


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def derive_seed(*parts: object) -> int:
    """A seed that depends on its parts alone, such as (seed, parameter name)."""
    return int(digest(*parts)[:15], 16)
