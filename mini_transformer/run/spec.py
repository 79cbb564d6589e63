"""A run is decided here, once. Training, storage and studies take the `RunSpec`, and never a raw config."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path
from typing import TypeVar

import numpy as np

from mini_transformer.config.checks import changed
from mini_transformer.config.schema import Config, Settings, editable
from mini_transformer.data.cache import Corpus, prepare
from mini_transformer.data.tokenizer import planned_vocab_size
from mini_transformer.errors import InputError, VariantCrashed
from mini_transformer.fairness.accounting import Sizes, build_on_meta, measure, sizes_of
from mini_transformer.fairness.build import GPT
from mini_transformer.fairness.treatment import treatment_notes
from mini_transformer.migrate.text import corpus_of_stored_runs
from mini_transformer.run.fingerprint import maths_fingerprint, own_fingerprint
from mini_transformer.storage.files import file_hash
from mini_transformer.storage.folder import RunFolder
from mini_transformer.storage.identity import Identity, run_name
from mini_transformer.training.hardware import Hardware, native_precision, pick_device
from mini_transformer.variants.lookup import Variants

T = TypeVar("T")
PATH_KEYS = "init_from", "data.path", "data.val_path", "data.test_path", "data.cache_dir"
PATH_OR_HUB_ID_KEYS = "data.hub", "tokenizer.name"


@dataclass(frozen=True, eq=False)
class RunSpec:
    config: Config  # its precision is not `auto`, and it means the same from any working folder
    corpus: Corpus
    variants: Variants
    _measured: dict = field(default_factory=dict)  # shared by the runs that differ only in their seed, LR or length

    def changed(self, settings: Settings) -> "RunSpec":
        """Of the same text and code."""
        same_model = not any(
            key.startswith(("ffn.", "model.", "arch.", "optim.")) for key in {*settings} - {"optim.lr"}
        )
        return replace(self, config=changed(self.config, settings), _measured=self._measured if same_model else {})

    def once(self, name: object, measure: Callable[[], T]) -> T:
        if name not in self._measured:
            self._measured[name] = measure()
        return self._measured[name]

    @property
    def vocab_size(self) -> int:
        return self.corpus.meta["vocab_size"]

    @property
    def key(self) -> str:
        """The name of its folder."""
        return run_name(self.config, self.identity)

    @property
    def identity(self) -> Identity:
        return self.once("identity", self.measure_identity)

    def measure_identity(self) -> Identity:
        config, at_seed_0 = self.config, changed(self.config, {"seed": 0})
        maths = maths_fingerprint(config, self.variants)
        return Identity(
            data=self.corpus.meta["fingerprint"],
            tokenizer=self.corpus.meta["tokenizer"],
            variant=self.variants.digest,
            init_from=file_hash(weights_file(config.init_from))[:16] if config.init_from else None,
            maths=maths | {"the FFN's width": [float(np.mean(self.sizes.ffn_hidden)) if self.sizes else 0.0]},
            ffn=own_fingerprint(self.variants, lambda variants: GPT(at_seed_0, self.vocab_size, variants)),
        )

    @property
    def sizes(self) -> Sizes | None:
        """None for a variant that crashes. In a study its runs fail and say why, and the other arms go on."""
        return self.once("model", self._describe_model)[0]

    @property
    def notes(self) -> list[str]:
        """On how its variant is treated."""
        return self.once("model", self._describe_model)[1]

    def _describe_model(self) -> tuple[Sizes | None, list[str]]:
        try:
            model = build_on_meta(self.config, self.vocab_size, self.variants)
        except VariantCrashed:
            return None, []
        return sizes_of(model), treatment_notes(model)

    @property
    def step_flops(self) -> int:
        """Of training, which is three times the forward pass."""
        return 3 * self.sizes.flops["total"] * self.config.tokens_per_step if self.sizes else 0

    @property
    def run_flops(self) -> int:
        return self.step_flops * self.config.train.steps


def require_memory(config: Config, variants: Variants) -> None:
    """A model that cannot fit is refused before any text is read."""
    Hardware(config).require_memory(measure(config, planned_vocab_size(config.tokenizer), variants))


def read_text(config: Config, stored: Iterable[RunFolder]) -> Corpus:
    """`stored` are runs that this one may go on from. If their text was read otherwise, it is read so again."""
    return corpus_of_stored_runs(config, stored) or prepare(config)


def resolve(config: Config, corpus: Corpus, variants: Variants) -> RunSpec:
    corpus.require(config.model.context)
    config = editable(config)
    if config.init_from:
        config.tokenizer = editable(RunFolder(config.init_from).config.tokenizer)
    if config.tokenizer.kind != "bpe":
        config.tokenizer.vocab_size = corpus.meta["vocab_size"]
    if config.precision == "auto":
        config.precision = native_precision(pick_device(config.device))
    if variants.code:
        used = variants.code.modules
        config.ffn.module = used if len(used) > 1 else next(iter(used), None)
    config.data = replace(config.data, **corpus.reading)
    config.train.eval_by_context = bool(config.train.eval_by_context)
    return RunSpec(changed(config, _absolute_paths(config)), corpus, variants)


def _absolute_paths(config: Config) -> Settings:
    given = {key: attrgetter(key)(config) for key in (*PATH_KEYS, *PATH_OR_HUB_ID_KEYS)}
    paths = {key: Path(value).expanduser().absolute() for key, value in given.items() if value}
    return {key: str(path) for key, path in paths.items() if key in PATH_KEYS or path.exists()}


def weights_file(run: str) -> Path:
    folder = RunFolder(run)
    folder.validate()
    if not (path := folder.path / "model.safetensors").is_file():
        raise InputError(f"init_from={run} has no final model. Choose a run that has finished.")
    return path
