"""A run is decided here, once. Training, storage and studies take the `RunSpec`, and never a raw config."""

from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Self

from mini_transformer.config.schema import Config, Settings, changed, digest
from mini_transformer.data.batches import evaluation_fingerprint, evaluation_splits
from mini_transformer.data.cache import Corpus
from mini_transformer.data.tokenizer import planned_vocab_size
from mini_transformer.errors import VariantCrashed
from mini_transformer.fairness.accounting import Sizes, build_on_meta, measure, sizes_of
from mini_transformer.fairness.build import GPT
from mini_transformer.isolation import alone
from mini_transformer.plugins.lookup import Variants
from mini_transformer.plugins.reads import changed_file
from mini_transformer.run.load import gives_stored_logits, load_model
from mini_transformer.source import require_unedited_trainer, trainer_hash
from mini_transformer.storage.files import file_hash, slug
from mini_transformer.storage.folder import RunFolder
from mini_transformer.storage.records import Inputs
from mini_transformer.storage.reuse import differences, run_key
from mini_transformer.training.device import Hardware, native_precision, pick_device

PATH_KEYS = "init_from", "data.path", "data.val_path", "data.test_path", "data.cache_dir"
PATH_OR_HUB_ID_KEYS = "data.hub", "tokenizer.name"


@dataclass(frozen=True, eq=False)
class RunSpec:
    config: Config  # its precision is not `auto`, and it means the same from any working folder
    corpus: Corpus
    variants: Variants
    inputs: Inputs
    eval_fingerprint: str  # a digest of the tokens that it is evaluated on
    trainer_hash: str
    _gives_logits: dict[str, bool] = field(default_factory=dict)  # by a stored run's id, since the check is slow

    def changed(self, settings: Settings) -> Self:
        """Returns the spec with other settings, and with the same text and code."""
        return replace(self, config=changed(self.config, settings))

    @property
    def vocab_size(self) -> int:
        return self.corpus.meta["vocab_size"]

    @property
    def prefix(self) -> str:
        config, model = self.config, self.config.model
        return f"{slug(config.ffn.label)}-{model.n_layers}x{model.d_model}-lr{config.optim.lr:g}-s{config.seed}"

    @property
    def key(self) -> str:
        return run_key(self.config, self.inputs)

    @property
    def code_hash(self) -> str:
        return digest(self.trainer_hash, self.variants.code and self.variants.code.code_hash)

    def differences(self, folder: RunFolder) -> list[str]:
        if found := differences(folder.config, folder.inputs, self.config, self.inputs):
            return found
        result = folder.result
        if result and result.status != "interrupted" and result.data["eval_fingerprint"] != self.eval_fingerprint:
            return ["it was evaluated on other tokens"]
        return []

    def code_change(self, folder: RunFolder) -> str | None:
        """A user's part can depend on more than its source, so it has two further checks."""
        if folder.code_hashes != [self.code_hash]:
            whose = "mini-transformer or of your part" if self.variants.code else "mini-transformer"
            return f"the source of {whose} has changed"
        if not self.variants.code:
            return None
        if file := changed_file(folder.reads, self.variants.code):
            return f"{file}, which {self.variants.title} read, has changed"
        if folder.logits and (folder.path / "model.safetensors").exists():
            if (run_id := folder.about["id"]) not in self._gives_logits:
                model = load_model(folder, self.vocab_size, self.variants)
                self._gives_logits[run_id] = gives_stored_logits(model, folder)
            if not self._gives_logits[run_id]:
                return "its model no longer gives its stored logits"
        return None

    @cached_property
    def meta_model(self) -> GPT | None:
        """Builds the model without memory. It is None if the variant crashes, so a study's other arms can continue."""
        try:
            return build_on_meta(self.config, self.vocab_size, self.variants)
        except VariantCrashed:
            return None

    @cached_property
    def sizes(self) -> Sizes | None:
        return sizes_of(self.meta_model) if self.meta_model else None

    @property
    def step_flops(self) -> int:
        """Training takes three times the forward pass."""
        return 3 * self.sizes.flops["total"] * self.config.tokens_per_step if self.sizes else 0

    @property
    def run_flops(self) -> int:
        return self.step_flops * self.config.train.steps

    @property
    def passes(self) -> float:
        """How often it reads its training split."""
        return self.config.tokens_per_run / self.corpus.meta["tokens"]["train"]


def require_memory(config: Config, variants: Variants) -> None:
    """Refuses a model that cannot fit, before any text is read."""
    Hardware(config).require_memory(measure(config, planned_vocab_size(config.tokenizer), variants))


def resolve(config: Config, corpus: Corpus, variants: Variants) -> RunSpec:
    require_unedited_trainer()
    corpus.require(config.model.context)
    config, starting_weights = deepcopy(config), None
    if config.init_from:
        config.tokenizer = deepcopy(RunFolder(config.init_from).config.tokenizer)
        starting_weights = file_hash(RunFolder(config.init_from).weights_file)[:16]
    if config.tokenizer.kind != "bpe":
        config.tokenizer.vocab_size = corpus.meta["vocab_size"]
    if config.precision == "auto":
        config.precision = native_precision(pick_device(config.device))
    if variants.code:
        used = variants.code.modules
        config.ffn.module = used if len(used) > 1 else next(iter(used), None)
    config = changed(config, _absolute_paths(config))
    if variants.code and config.ffn.init is None:
        with suppress(VariantCrashed), alone():
            GPT(config, 1, variants.fresh())  # which asks for ffn.init, if the variant needs it, before anything trains
    inputs = Inputs(corpus.meta["fingerprint"], corpus.meta["tokenizer"], starting_weights)
    evaluated_on = evaluation_fingerprint(evaluation_splits(corpus, config))
    return RunSpec(config, corpus, variants, inputs, evaluated_on, trainer_hash())


def _absolute_paths(config: Config) -> Settings:
    given = {key: attrgetter(key)(config) for key in (*PATH_KEYS, *PATH_OR_HUB_ID_KEYS)}
    paths = {key: Path(value).expanduser().absolute() for key, value in given.items() if value}
    return {key: str(path) for key, path in paths.items() if key in PATH_KEYS or path.exists()}
