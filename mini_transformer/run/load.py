"""Loads a stored run: its model, its tokenizer, and the tokens to evaluate it on."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from copy import deepcopy
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from mini_transformer.config.schema import Config, Settings, changed
from mini_transformer.console import warn
from mini_transformer.data import tokenizer as tokenizing
from mini_transformer.data.batches import Evaluation, Rows, evaluation_fingerprint, evaluation_of, evaluation_splits
from mini_transformer.data.cache import HELD_OUT, SPLITS, Corpus, prepare
from mini_transformer.errors import InputError, VariantCrashed, unknown
from mini_transformer.fairness.build import GPT
from mini_transformer.isolation import alone, matmul_precision, seeded, state_restored
from mini_transformer.plugins.lookup import Variants, stored_variants
from mini_transformer.run.sample import generate
from mini_transformer.storage.folder import RunFolder
from mini_transformer.storage.reuse import deciding_settings
from mini_transformer.training import checkpoint
from mini_transformer.training.python_state import PythonState
from mini_transformer.training.step import mean_loss

SOURCE_KEYS = ("data.path", "data.hub", "data.subset", "data.revision", "data.val_path", "data.test_path")


def load_weights(folder: RunFolder, model: GPT, remedy: str = "Has the FFN's source changed since?") -> str:
    """Gives `model` the run's final weights, or else its latest checkpoint's. Returns their Python state."""
    if folder.weights_file.name == "model.safetensors":
        return (checkpoint.load(folder.weights_file, model.tensors(), remedy) or {}).get("python", "")
    state = checkpoint.load_latest(folder, {f"model.{name}": value for name, value in model.tensors().items()}, remedy)
    warn(f"{folder.path} has no final model, so this is its checkpoint of step {state['step']:,}.")
    return state.get("python", "")


def load_model(folder: RunFolder, vocab_size: int, variants: Variants, device: str = "cpu") -> GPT:
    """Builds the stored model, in evaluation mode. Moving it later would leave its Python state behind."""
    model = GPT(folder.config, vocab_size, variants.fresh(), folder.widths)
    python_state = load_weights(folder, model)
    model.to(device)
    if python_state:
        PythonState(model).load(python_state)
    return model.eval()


@torch.no_grad()
def some_logits(model: GPT) -> list[float] | None:
    """One logit at each position of four fixed rows. Returns None if a user's part fails on so short an input."""
    shape = 4, min(model.shape.context, 32), 2
    pairs = torch.from_numpy(np.random.RandomState(0).randint(model.shape.vocab_size, size=shape))
    with (
        suppress(VariantCrashed),
        model.variants.running(),
        alone(),
        seeded(0, "logits"),
        state_restored(model, parameters=False),
        matmul_precision("highest"),
        torch.autocast("cpu", enabled=False),
    ):
        return model(pairs[..., 0]).gather(-1, pairs[..., 1:]).flatten().nan_to_num(0, 0, 0).tolist()
    return None


def gives_stored_logits(model: GPT, folder: RunFolder) -> bool:
    """One row may differ, since rounding on another CPU can tip a router."""
    if (stored := folder.logits) is None:
        return True
    logits = some_logits(model)
    return logits is not None and np.isclose(logits, stored, rtol=1e-4, atol=1e-4).mean() >= 3 / 4


def start_from(run: str, model: GPT) -> None:
    """Gives `model` the weights of a run. A changed setting that the shapes do not reveal gets a warning."""
    old, new = deciding_settings(RunFolder(run).config), deciding_settings(model.config)
    if old["model.n_heads"] != new["model.n_heads"]:
        raise InputError(f"init_from={run} has model.n_heads={old['model.n_heads']}, not {new['model.n_heads']}.")
    load_weights(RunFolder(run), model, "Give the model, arch and ffn settings of that run.")
    model_keys = [key for key in old if key.startswith(("ffn.", "arch."))]
    if lost := [f"{key}={old[key]}" for key in model_keys if new.get(key) != old[key]]:
        warn(f"The weights of {run} were trained with {', '.join(lost)}, which this run does not have.")


class Run(RunFolder):
    def __init__(self, path: str | Path, trust_code: bool = False, variants: Variants | None = None) -> None:
        """`variants` stand in for the run's copy of its code, and are known to compute the same."""
        super().__init__(path)
        self.trust_code, self.variants = trust_code, variants
        self.read_splits: Callable[[], dict[str, Evaluation]] = partial(own_splits, RunFolder(path))
        self.on_other_text = False  # whether `splits` has been replaced by tokens that are not the run's own

    @cached_property
    def config(self) -> Config:
        """The caller's to edit, as that of `load_config` is."""
        return deepcopy(RunFolder(self.path).config)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return tokenizing.load(self.path / "tokenizer.json")

    @cached_property
    def model(self) -> GPT:
        """The final model, or else the latest checkpoint's, on the CPU and in evaluation mode."""
        _ = self.weights_file  # a run without weights is refused before its code is run
        variants = self.variants or stored_variants(self, self.trust_code)
        vocab_size = tokenizing.vocab_size(self.tokenizer)
        if variants.code and not self.about.get("called_by_name", True):  # only the weights can say how it was called
            with suppress(InputError):
                return load_model(self, vocab_size, replace(variants, earlier_call="sizes"))
            variants = replace(variants, earlier_call="bias third")
        model = load_model(self, vocab_size, variants)
        if not self.variants and not gives_stored_logits(model, self):
            raise InputError(
                f"{self.path} cannot be loaded: its model no longer gives its stored logits. Undo the edit to "
                "mini-transformer, restore the file or the environment that your part reads, or train the run again."
            )
        return model

    @cached_property
    def splits(self) -> dict[str, Evaluation]:
        """The evaluation tokens by split, read again from the run's text."""
        return self.read_splits()

    @property
    def held_out(self) -> str:
        """The split that a study reports."""
        return "test" if "test" in self.splits else "val"

    @cached_property
    def measured_loss(self) -> float:
        """The loss on that split, as it was when first asked for."""
        return self.evaluate(split=self.held_out)

    def tokens(self, split: str = "test") -> tuple[Tensor, Tensor]:
        """The inputs and targets that the run was evaluated on, each (rows, context). A target of -1 is not scored."""
        inputs, targets = self._rows_of(split)
        return torch.tensor(inputs), torch.tensor(targets)

    def evaluate(self, model: nn.Module | None = None, split: str = "test") -> float:
        """The loss on those tokens, in the run's precision. `model` may be any module from tokens to logits."""
        rows, precision = self._rows_of(split), self.result.precision if self.result else "fp32"
        return mean_loss(self.model if model is None else model, rows, precision)

    def generate(
        self, prompt: str = "", tokens: int = 100, temperature: float = 0.8, top_k: int = 40, seed: int = 0
    ) -> str:
        """The prompt and its continuation, as `sample` prints them. A temperature of 0 is greedy."""
        return generate(self.model, self.tokenizer, prompt, tokens, temperature, top_k, seed)

    def _rows_of(self, split: str) -> Rows:
        if split not in self.splits:
            raise unknown(f"split of {self.path}:", split, self.splits)
        return self.splits[split].rows


def load_run(path: str | Path, trust_code: bool = False) -> Run:
    """A run folder's `config`, `result`, `metrics`, `events`, `probes`, `model` and `tokenizer`.

    The model of someone else's variant runs their code, and so needs `trust_code`.
    """
    run = Run(path, trust_code)
    _ = run.about  # which refuses a folder that is not a run's, or is of a later format
    return run


def _corpus(run: RunFolder, changes: Settings, scored: tuple[str, ...] = HELD_OUT) -> Corpus:
    """Prepares the run's text. It uses the stored tokenizer where the settings may not give that again."""
    config: Config = run.config
    if config.data.cache_dir and not Path(config.data.cache_dir).is_dir():
        changes = {"data.cache_dir": None} | changes
    if config.init_from or config.tokenizer.name or any(key in changes for key in SOURCE_KEYS):
        changes = changes | {"init_from": str(run.path)}
    return prepare(changed(config, changes), scored)


def _is_own(run: RunFolder, corpus: Corpus) -> bool:
    """Whether the run held these tokens out. After another split of the same text, it may have trained on them."""
    if run.result is None:
        return corpus.meta["fingerprint"] == run.inputs.data
    return evaluation_fingerprint(evaluation_splits(corpus, run.config)) == run.result.data["eval_fingerprint"]


def own_splits(run: RunFolder) -> dict[str, Evaluation]:
    """The inputs and targets that the run was evaluated on, by split."""
    try:
        corpus = _corpus(run, {})
    except InputError as error:
        raise InputError(f"{run.path} needs its text to be evaluated. {error}") from None
    if not _is_own(run, corpus):
        raise InputError(
            f"The text of {run.path} no longer gives the tokens that it was evaluated on. Restore the text, or give "
            "held-out text as data.test_path."
        )
    return evaluation_splits(corpus, run.config)


def splits_of_text(run: RunFolder, changes: Settings) -> tuple[dict[str, Evaluation], bool]:
    """Returns the splits that other `data.` settings give, and whether they are the run's own text."""
    if {"data.path", "data.hub"} & set(changes):
        changes = dict.fromkeys(SOURCE_KEYS) | changes
    files = {split: path for split in ("val", "test") if (path := changes.get(f"data.{split}_path"))}
    with suppress(InputError) if files else nullcontext():  # a held-out file does not need the run's own text
        corpus = _corpus(run, changes, HELD_OUT if files else SPLITS)
        if _is_own(run, corpus):
            return evaluation_splits(corpus, run.config), True
    if not files:
        return dict.fromkeys(HELD_OUT, _all_of(corpus, run.config)), False
    no_source = changes | dict.fromkeys(SOURCE_KEYS)
    corpora = {split: _corpus(run, no_source | {"data.path": path}, SPLITS) for split, path in files.items()}
    splits = {split: _all_of(corpus, run.config) for split, corpus in corpora.items()}
    return dict.fromkeys(HELD_OUT, next(iter(splits.values()))) | splits, False


def _all_of(corpus: Corpus, config: Config) -> Evaluation:
    corpus.require_little_lost()
    tokens = np.concatenate([corpus.tokens(split) for split in SPLITS])
    if len(tokens) < 2:
        raise InputError("Too little text: a loss needs at least two tokens.")
    return evaluation_of(tokens, np.concatenate([corpus.sizes(split) for split in SPLITS]), config)
