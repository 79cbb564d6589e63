"""A run's identity: all that decides its result. Nothing else hashes a config."""

from dataclasses import asdict, dataclass, field, fields

from mini_transformer.config.formats import FORMAT_1_VARIANTS, MEANT
from mini_transformer.config.schema import Config, Settings, digest, flatten
from mini_transformer.storage.files import slug
from mini_transformer.storage.witness import Witness, first_difference

# Keys that do not decide the result, or that a field of `Identity` stands for.
INCIDENTAL = (
    *("data.", "tokenizer.", "wandb.", "ffn.module", "init_from", "device", "compile"),
    *("run_dir", "overwrite", "trust_code", "train.micro_batch_size", "train.eval_every", "train.checkpoint_every"),
    *("train.activation_checkpointing", "train.diagnostics", "train.cuda_graph", "train.deterministic"),
)


@dataclass(frozen=True)
class Identity:
    """What decides a result beside the config. The defaults are what format 1 meant."""

    data: str  # a fingerprint of the tokens
    tokenizer: str
    variant: str | None  # a digest of the user's code; None for built-ins
    revisions: dict[str, int] = field(default_factory=dict)  # of the built-in maths in use, where past the first
    init_from: str | None = None  # a digest of the starting weights
    format_1_variant: str | None = field(default=None, compare=False)  # what that format would make of the code
    format_2_variant: str | None = field(default=None, compare=False)
    witness: Witness | None = field(default=None, compare=False)  # of the user's code, with its initial weights

    def exact(self) -> Settings:
        """The parts that are compared exactly, and name a run's folder."""
        return {part.name: getattr(self, part.name) for part in fields(self) if part.compare}

    def stored(self) -> Settings:
        return self.exact() | {"witness": self.witness}

    def is_of_the_code_of(self, stored: "Identity") -> bool:
        """A run of format 2 has no witness, and is held to that format's digest."""
        return stored.variant in (self.variant, self.format_2_variant or self.variant)

    @classmethod
    def of_stored(cls, about: Settings, config: Config) -> "Identity":
        known = {key.name: about[key.name] for key in fields(cls) if key.name in about}
        if about["format"] == 1 and {config.ffn.name, config.ffn.expert} <= set(FORMAT_1_VARIANTS):
            known["variant"] = None
        return cls(**known)


def decisive(config: Config) -> Settings:
    """The settings that decide a run's result."""
    settings = {key: value for key, value in flatten(asdict(config)).items() if not key.startswith(INCIDENTAL)}
    ratios = config.ratios
    return settings | {
        "ffn.ratio": ratios[0] if len(set(ratios)) == 1 else ratios,
        "ffn.init": config.ffn.init or "standard",
    }


def _digest(settings: Settings, *more: object) -> str:
    stated = {key: value for key, value in settings.items() if key not in MEANT[1] or value != MEANT[1][key]}
    return digest({key: float(value) if type(value) is int else value for key, value in stated.items()}, *more)[:8]


def run_prefix(config: Config) -> str:
    shape = f"{config.model.n_layers}x{config.model.d_model}"
    return f"{slug(config.ffn.label)}-{shape}-lr{config.optim.lr:g}-s{config.seed}"


def run_name(config: Config, identity: Identity) -> str:
    return f"{run_prefix(config)}-{_digest(decisive(config), identity.exact())}"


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
    if config.train.eval_by_context is None:
        new["train.eval_by_context"] = old["train.eval_by_context"]
    if (was.data, was.tokenizer) != (identity.data, identity.tokenizer):
        for settings, source, known in (old, stored, was), (new, config, identity):
            settings |= flatten({"data": asdict(source.data), "tokenizer": asdict(source.tokenizer)})
            settings["the data fingerprint"] = f"{known.data}/{known.tokenizer}"
    if stored.ffn.label == config.ffn.label:
        old["the revision of the built-in maths"] = was.revisions
        new["the revision of the built-in maths"] = identity.revisions
        if not identity.is_of_the_code_of(was) and (was.variant is None or was.variant != identity.format_1_variant):
            old["the variant's source"], new["the variant's source"] = was.variant, identity.variant
    old["the weights of init_from"], new["the weights of init_from"] = was.init_from, identity.init_from
    found = [
        f"{key} is {old.get(key)} there and {new.get(key)} here" for key in old | new if old.get(key) != new.get(key)
    ]
    if not found and was.witness and identity.witness is not None:
        what = first_difference(was.witness, identity.witness)
        return [f"with its initial weights, today's code does not reproduce {what}"] if what else []
    return found
