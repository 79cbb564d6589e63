"""Measurements beside training: evaluation, probes, and whether a jump in the loss is the model's or the data's.

None of them changes a weight.
"""

import numpy as np
from torch import Tensor

from mini_transformer.console import warn
from mini_transformer.data.batches import evaluation_fingerprint, evaluation_splits
from mini_transformer.data.cache import Corpus
from mini_transformer.errors import Note
from mini_transformer.fairness.widths import output_layers
from mini_transformer.monitor import probes
from mini_transformer.monitor.probes import learned_values, loss_by_token, middle_nonlinearity
from mini_transformer.plugins.imports import located
from mini_transformer.storage.records import DataFacts, Details, Probe
from mini_transformer.training.step import Trainer

PROBE_TOKENS = 1024
EXCERPT = 160  # characters


class Watcher:
    def __init__(self, trainer: Trainer, corpus: Corpus) -> None:
        self.trainer, self.corpus, self.config = trainer, corpus, trainer.config
        self.splits = evaluation_splits(corpus, self.config)
        self.held_out = "test" if "test" in self.splits else "val"
        self.probing = self.config.train.diagnostics
        self.notes: list[Note] = []
        self.at_start = learned_values(trainer.model)  # before any checkpoint is loaded
        self.latest: dict[str, Tensor] = {}  # by split, the loss of each target

    def note(self, note: Note) -> None:
        """Warns about the variant, and keeps the note for the report."""
        if note not in self.notes:
            warn(note)
            self.notes.append(note)

    def loss(self, split: str) -> float:
        inputs, targets = self.splits[split].rows
        with self.trainer.optimizer.evaluating():
            self.latest[split] = self.trainer.evaluate(inputs, targets)
        return float(self.latest[split].sum(1).double().numpy().sum() / (targets >= 0).sum())

    def details(self) -> Details:
        """Gathers the diagnostics to store. Call it after the final weights have been evaluated."""
        model, split = self.trainer.model, self.held_out
        with self.trainer.observing():
            curve = middle_nonlinearity(model, self._probe_rows()[0])
        by_token = loss_by_token(self.latest[split].double().numpy(), self.splits[split].rows[1])
        return Details(start=self.at_start, end=learned_values(model), by_token=by_token, nonlinearity=curve)

    def _probe_rows(self) -> tuple[Tensor, Tensor]:
        inputs, targets = self.splits["val"].rows
        count = min(max(PROBE_TOKENS // self.config.model.context, 1), len(inputs))
        rows = np.arange(count) * (len(inputs) // count)
        return self.trainer.hardware.put(inputs[rows]), self.trainer.hardware.put(targets[rows])

    def bits_per_byte(self, split: str, loss: float | None) -> float | None:
        return None if loss is None else self.splits[split].bits_per_byte(loss)

    def describe(self) -> DataFacts:
        """Describes the data and the evaluation tokens, so that a report can tell whether losses are comparable."""
        meta = self.corpus.meta
        return DataFacts(
            fingerprint=meta["fingerprint"],
            tokenizer=meta["tokenizer"],
            documents=meta["documents"],
            vocab_size=meta["vocab_size"],
            train_tokens=meta["tokens"]["train"],
            leaked_documents=meta["leaked_documents"],
            eval_fingerprint=evaluation_fingerprint(self.splits),
            eval_tokens={split: evaluation.tokens for split, evaluation in self.splits.items()},
            eval_bytes={split: evaluation.text_bytes for split, evaluation in self.splits.items()},
        )

    def remeasure(self, step: int) -> tuple[float, str]:
        """The present model's loss on the batch of an earlier step, and the start of that batch's worst sequence."""
        batch = self.trainer.batch_of(step)
        losses = self.trainer.evaluate(batch[:, :-1], batch[:, 1:]).sum(1).double().numpy() / self.config.model.context
        return float(losses.mean()), self.corpus.tokenizer.decode(batch[np.argmax(losses)].tolist())[:EXCERPT]

    def snapshot(self) -> list[probes.Weights]:
        return [probes.snapshot(block.ffn) for block in self.trainer.model.blocks]

    def probe(self, step: int, before: list[probes.Weights]) -> list[Probe]:
        """`before` holds the FFNs as they were ahead of this step's update. A probe that fails ends only the probes."""
        model, hardware = self.trainer.model, self.trainer.hardware
        try:
            outputs = [output_layers(block.ffn, spec) for block, spec in zip(model.blocks, model.specs)]
            with self.trainer.observing(), hardware.autocast():
                layers = probes.probe(model, *self._probe_rows(), outputs, before)
        except Exception as error:
            self.note(Note("no_probes", f"The FFN cannot be probed ({located(error)}), so this run has no probes."))
            self.probing = False
            return []
        return [{"step": step, **layer} for layer in layers]
