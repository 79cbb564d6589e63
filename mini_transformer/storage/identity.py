"""A run's identity: all that decides its result. Nothing else hashes a config."""

from dataclasses import asdict, dataclass

from mini_transformer.config.schema import Config, Settings, digest, flatten
from mini_transformer.migrate.records import ORIGINAL_DEFAULTS
from mini_transformer.storage.files import slug
from mini_transformer.storage.fingerprint import Fingerprint, first_difference

# Keys that do not decide the result, or that a field of `Identity` stands for.
IGNORED_KEYS = (
    *("data.", "tokenizer.", "wandb.", "ffn.module", "init_from", "device", "compile"),
    *("run_dir", "overwrite", "trust_code", "train.micro_batch_size", "train.eval_every", "train.checkpoint_every"),
    *("train.activation_checkpointing", "train.diagnostics", "train.cuda_graph", "train.deterministic"),
)


@dataclass(frozen=True)
class Identity:
    """What decides a result beside the config."""

    data: str  # a digest of the tokens
    tokenizer: str
    variant: str | None = None  # a digest of the user's source; None for built-ins
    init_from: str | None = None  # a digest of the starting weights
    maths: Fingerprint | None = None  # what this package's own code computes under the config
    ffn: Fingerprint | None = None  # what the user's code computes, with its initial weights

    @property
    def digests(self) -> list[str | None]:
        return [self.data, self.tokenizer, self.variant, self.init_from]


def decisive(config: Config) -> Settings:
    """The settings that decide a run's result."""
    settings = {key: value for key, value in flatten(asdict(config)).items() if not key.startswith(IGNORED_KEYS)}
    ratios = config.ratios
    return settings | {
        "ffn.ratio": ratios[0] if len(set(ratios)) == 1 else ratios,
        "ffn.init": config.ffn.init or "standard",
    }


def _digest(settings: Settings, *more: object) -> str:
    stated = {key: value for key, value in settings.items() if (key, value) not in ORIGINAL_DEFAULTS.items()}
    return digest({key: float(value) if type(value) is int else value for key, value in stated.items()}, *more)[:8]


def run_prefix(config: Config) -> str:
    shape = f"{config.model.n_layers}x{config.model.d_model}"
    return f"{slug(config.ffn.label)}-{shape}-lr{config.optim.lr:g}-s{config.seed}"


def run_name(config: Config, identity: Identity) -> str:
    return f"{run_prefix(config)}-{_digest(decisive(config), identity.digests)}"


def study_name(name: str, shared: Config, data: str) -> str:
    """From what the arms share, so that a study that gains an arm or a seed finds its runs."""
    settings = decisive(shared)
    del settings["train.eval_by_context"]  # a study takes it from its folder
    return f"{slug(name)}-{_digest(settings, data)}"


def text_key(config: Config) -> str:
    """The same for configs that name the same text and tokenizer."""
    return digest(asdict(config.data), asdict(config.tokenizer), config.init_from)


def differences(stored: Config, was: Identity, config: Config, identity: Identity) -> list[str]:
    """In words, how a stored run differs from the one asked for. Empty if they are the same."""
    old, new = decisive(stored), decisive(config)
    if (was.data, was.tokenizer) != (identity.data, identity.tokenizer):
        for settings, source, known in (old, stored, was), (new, config, identity):
            settings |= flatten({"data": asdict(source.data), "tokenizer": asdict(source.tokenizer)})
            settings["the data fingerprint"] = f"{known.data}/{known.tokenizer}"
    if stored.ffn.label == config.ffn.label:
        old["the variant's source"], new["the variant's source"] = was.variant, identity.variant
    old["the weights of init_from"], new["the weights of init_from"] = was.init_from, identity.init_from
    found = [
        f"{key} is {old.get(key)} there and {new.get(key)} here" for key in old | new if old.get(key) != new.get(key)
    ]
    if found:
        return found
    if what := first_difference(was.maths or {}, identity.maths or {}):
        return [f"mini-transformer's own code has changed, and does not reproduce {what}"]
    if was.ffn and (what := first_difference(was.ffn, identity.ffn or {})):
        return [f"with its initial weights, today's code does not reproduce {what}"]
    return []
