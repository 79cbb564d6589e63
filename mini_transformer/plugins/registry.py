"""What has been registered by name."""

from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from torch import nn

from mini_transformer.config.schema import BUILT_IN_OPTIMIZERS, PART_KEYS, Config, FFNConfig
from mini_transformer.errors import InputError
from mini_transformer.model.attention import Attention
from mini_transformer.model.ffn import DENSE_FFNS
from mini_transformer.model.moe import MixtureOfExperts
from mini_transformer.model.norm import RMSNorm, layer_norm

Variant = TypeVar("Variant", bound=Callable[..., object])
Classes = dict[str, Any]  # an FFN by its name, and anything else by "KIND:NAME"
BUILT_IN_FFNS: Classes = {**DENSE_FFNS, "moe": MixtureOfExperts}
BUILT_IN: Classes = {
    **BUILT_IN_FFNS,
    "norm:rmsnorm": RMSNorm,
    "norm:layernorm": layer_norm,
    "attention:standard": Attention,
    **{f"optimizer:{name}": None for name in BUILT_IN_OPTIMIZERS},  # one class of the trainer's serves both
}
REGISTRY: Classes = dict(BUILT_IN)
REGISTERED: list[str] = []  # the keys, in the order of the calls
BUILT_IN_SCORES = ("loss", "int8", "int4", "sparsity", "perplexity", "bits_per_byte", "tokens_per_second")


class Scorer(NamedTuple):
    function: Callable[[Any], object]  # from a loaded run to a number
    higher_is_better: bool | None = None  # None: it was not said


def _registering(kind: str, name: str, entry: Callable[[Any], object] | None = None) -> Callable[[Variant], Variant]:
    """`entry` makes what the registry holds, if that is not the builder itself."""
    if not isinstance(name, str):
        raise InputError(f'register_{kind} needs a name: write @register_{kind}("my_{kind}").')
    key = name if kind == "ffn" else f"{kind}:{name}"
    if is_built_in(key) or (kind == "score" and name in BUILT_IN_SCORES):
        raise InputError(f"'{name}' is a built-in {kind.replace('ffn', 'FFN')}. Register yours under another name.")

    def register(builder: Variant) -> Variant:
        if (isinstance(builder, nn.Module) and kind != "score") or not callable(builder):
            raise InputError(f"{title(key)} must be a class or a function, since each use builds its own.")
        REGISTRY[key] = entry(builder) if entry else builder
        REGISTERED.append(key)
        return builder

    return register


def register_ffn(name: str) -> Callable[[Variant], Variant]:
    """Decorates a class or a function, so that `ffn=NAME` calls it with `(d_model, hidden, bias)` to get a module."""
    return _registering("ffn", name)


def register_norm(name: str) -> Callable[[Variant], Variant]:
    """Adds a choice for `arch.norm`. It is called with `(width)`, for each norm of the model."""
    return _registering("norm", name)


def register_attention(name: str) -> Callable[[Variant], Variant]:
    """Adds a choice for `arch.attention`, called with `(d_model, n_heads)`. Its `forward` may take `rotate`."""
    return _registering("attention", name)


def register_optimizer(name: str, only: str | None = None) -> Callable[[Variant], Variant]:
    """Adds a choice for `optim.name`. It is called with `(parameters, lr)`, and returns a torch optimiser.

    With `only="matrices"` it gets the tensors that Muon would get, and AdamW gets the rest.
    """
    if only not in (None, "matrices"):
        raise InputError(f'register_optimizer takes only="matrices" or nothing, and not only={only!r}.')

    def marked(builder: Callable[..., object]) -> object:
        wrapper = partial(builder)  # the class itself may be torch's, or have another name too
        vars(wrapper).update(only=only, __module__=builder.__module__)
        return wrapper

    return _registering("optimizer", name, marked if only else None)


def takes_only_matrices(builder: object) -> bool:
    return isinstance(builder, partial) and vars(builder).get("only") == "matrices"


def register_score(name: str, higher_is_better: bool | None = None) -> Callable[[Variant], Variant]:
    """Decorates a function from a loaded run to a number, for `study.scores`, `study.metric` and `evaluate`."""
    return _registering("score", name, partial(Scorer, higher_is_better=higher_is_better))


def kind_and_name(key: str) -> tuple[str, str]:
    kind, _, name = key.partition(":")
    return (kind, name) if name and kind in (*PART_KEYS, "score") else ("ffn", key)


def title(key: str) -> str:
    """Names a part as the user chooses it, such as `arch.norm=dyt`."""
    kind, name = kind_and_name(key)
    return f"{PART_KEYS.get(kind, kind)}={name}"


def of_kind(kind: str, keys: Iterable[str]) -> list[str]:
    """The names among these keys of the registry, for a kind such as `ffn` or `score`."""
    return [name for its_kind, name in map(kind_and_name, keys) if its_kind == kind]


def is_built_in(key: str) -> bool:
    return key in BUILT_IN


def ffns_in_use(config: FFNConfig) -> list[str]:
    names = list(dict.fromkeys(config.layers or [config.name]))
    if "moe" in names:
        names.append(str(config.options.get("expert", config.expert)))
    return names


def key_of(kind: str, config: Config) -> str:
    return f"{kind}:{attrgetter(PART_KEYS[kind])(config)}"


def keys_in_use(config: Config) -> list[str]:
    return [*ffns_in_use(config.ffn), *(key_of(kind, config) for kind in PART_KEYS)]


def is_control(name: str) -> bool:
    return name in ("linear", "none")
