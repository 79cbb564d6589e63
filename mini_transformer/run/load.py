"""A stored run, with its model and tokenizer."""

from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from mini_transformer.config.schema import Config, editable
from mini_transformer.console import warn
from mini_transformer.data import tokenizer as tokenizing
from mini_transformer.data.batches import Rows
from mini_transformer.errors import InputError, VariantError, unknown
from mini_transformer.fairness.build import GPT
from mini_transformer.fairness.fingerprint import IN_EVALUATION
from mini_transformer.migrate.runs import maths_of, require_its_code
from mini_transformer.run.fingerprint import LOGITS, maths_fingerprint
from mini_transformer.run.sample import generate
from mini_transformer.run.spec import weights_file
from mini_transformer.run.store import fingerprint_mismatch, with_final_weights
from mini_transformer.run.text import own_rows
from mini_transformer.storage.fingerprint import first_difference
from mini_transformer.storage.folder import RunFolder
from mini_transformer.storage.identity import decisive
from mini_transformer.training import checkpoint
from mini_transformer.training.evaluation import mean_loss
from mini_transformer.training.python_state import PythonState
from mini_transformer.variants.lookup import Variants, stored_variants


def start_from(run: str, model: GPT) -> None:
    """Gives `model` the final weights of a run. A changed setting that the shapes do not reveal gets a warning."""
    old, new = decisive(RunFolder(run).config), decisive(model.config)
    if old["model.n_heads"] != new["model.n_heads"]:
        raise InputError(f"init_from={run} has model.n_heads={old['model.n_heads']}, not {new['model.n_heads']}.")
    checkpoint.load(weights_file(run), model.tensors(), "Give the model, arch and ffn settings of that run.")
    model_keys = [key for key in old if key.startswith(("ffn.", "arch."))]
    if lost := [f"{key}={old[key]}" for key in model_keys if new.get(key) != old[key]]:
        warn(f"The weights of {run} were trained with {', '.join(lost)}, which this run does not have.")


class Run(RunFolder):
    def __init__(self, path: str | Path, trust_code: bool = False, variants: Variants | None = None) -> None:
        """`variants` stand in for the run's copy of its code, and are known to compute the same."""
        super().__init__(path)
        self.trust_code, self.variants = trust_code, variants
        self.read_rows: Callable[[], dict[str, Rows]] = partial(own_rows, RunFolder(path))
        self.on_other_text = False  # whether `rows` has been replaced by tokens that are not the run's own

    @cached_property
    def config(self) -> Config:
        """The caller's to edit, as that of `load_config` is."""
        return editable(RunFolder(self.path).config)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return tokenizing.load(self.path / "tokenizer.json")

    @cached_property
    def model(self) -> GPT:
        """On the CPU, in evaluation mode: the final model, or else the latest checkpoint's."""
        final = self.path / "model.safetensors"
        if not final.exists() and not self.checkpoints:
            raise InputError(f"{self.path} holds no model: the run has saved no checkpoint. Train it further first.")
        if not (variants := self.variants):
            self._require_same_code(variants := stored_variants(self, self.trust_code))
        model = GPT(self.config, tokenizing.vocab_size(self.tokenizer), variants.fresh(), self.widths)
        if final.exists():
            return with_final_weights(model, self).eval()
        state = checkpoint.load_latest(self, {f"model.{name}": value for name, value in model.tensors().items()})
        PythonState(model).load(state.get("python", ""))
        warn(f"{self.path} has no final model, so this is its checkpoint of step {state['step']:,}.")
        return model.eval()

    def _require_same_code(self, variants: Variants) -> None:
        """As far as it decides what the weights compute."""
        require_its_code(self, variants)
        if reason := fingerprint_mismatch(self, variants, among=IN_EVALUATION):
            raise VariantError(
                f"{self.path} cannot be loaded: {reason}. Restore the file or the environment that its code reads."
            )
        now = maths_fingerprint(self.config, variants, only_logits=True)
        if first_difference(maths_of(self, now, among=LOGITS), now, among=LOGITS):
            raise InputError(
                f"{self.path} cannot be loaded: mini-transformer's own code has changed, and would give other logits "
                "with its weights. Undo the edit, or train the run again."
            )

    @cached_property
    def rows(self) -> dict[str, Rows]:
        """The evaluation tokens by split, read again from the run's text."""
        return self.read_rows()

    @property
    def held_out(self) -> str:
        """The split that a study reports."""
        return "test" if "test" in self.rows else "val"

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
        if split not in self.rows:
            raise unknown(f"split of {self.path}:", split, self.rows)
        return self.rows[split]


def load_run(path: str | Path, trust_code: bool = False) -> Run:
    """A run folder's `config`, `result`, `metrics`, `events`, `probes`, `model` and `tokenizer`.

    The model of someone else's variant runs their code, and so needs `trust_code`.
    """
    run = Run(path, trust_code)
    run.validate()
    return run
