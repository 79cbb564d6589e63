"""One run of the built-in trainer, with its scores."""

import os
from dataclasses import dataclass

import torch

from mini_transformer.config.checks import changed
from mini_transformer.config.schema import Config
from mini_transformer.console import warn
from mini_transformer.data.batches import evaluation_splits
from mini_transformer.data.cache import Corpus
from mini_transformer.errors import InputError
from mini_transformer.scores.lookup import FoundScore
from mini_transformer.storage.code import Code
from mini_transformer.storage.records import Score
from mini_transformer.storage.witness import Witness, first_difference
from mini_transformer.study.base import BaseJob
from mini_transformer.training.load import Run
from mini_transformer.training.replay import first_witness
from mini_transformer.training.run import train
from mini_transformer.variants.lookup import Variants, variants_from_code
from mini_transformer.variants.registry import names_in_use


@dataclass(frozen=True)
class Job(BaseJob):
    config: Config
    corpus: Corpus
    code: Code | None  # as it was when the study started
    witness: Witness | None  # what that code computed then
    scores: list[FoundScore]
    metric: Score

    def carry_out(self, threads: int | None, gpu: int | None) -> None:
        if threads:
            torch.set_num_threads(threads)
        if not super().is_done():  # a run that was refused says so again
            self._train(self.config if gpu is None else changed(self.config, {"device": f"cuda:{gpu}"}))
        if self.folder.status == "finished":
            self._measure_scores()

    def _train(self, config: Config) -> None:
        """Waits for a folder that is in use: a run left over from a study that was killed may still be saving."""
        if self.witness:
            now = first_witness(config, self.corpus.meta["vocab_size"], self._variants())
            if what := first_difference(self.witness, now or {}):
                raise InputError(f"Its code has stopped reproducing {what} since the study began. Has a file changed?")
        train(config, corpus=self.corpus, wait=True, plots=False, variants=self._variants())

    def _variants(self) -> Variants:
        return variants_from_code(names_in_use(self.config.ffn), self.code)

    def _measure_scores(self) -> None:
        def load() -> Run:
            run = Run(self.folder.path, variants=self._variants())
            run.rows = evaluation_splits(self.corpus, run.config)
            return run

        for found in self.scores:
            try:
                found.measure(load)
            except InputError as error:
                if found.score == self.metric:
                    raise
                warn(f"{self.run.arm}: {error}")

    def is_done(self) -> bool:
        if self.folder.status == "finished":
            return {found.score for found in self.scores} <= set(self.folder.scores)
        return super().is_done()

    def fraction_done(self) -> float:
        """From the last row of the run's log, which works for a run on another machine too."""
        try:
            with (self.folder.path / "metrics.jsonl").open("rb") as file:
                file.seek(max(file.seek(0, os.SEEK_END) - 1024, 0))
                return int(file.read().rpartition(b'{"step": ')[2].partition(b",")[0]) / self.config.train.steps
        except (OSError, ValueError):
            return 0.0

    def outcome(self) -> str:
        result = self.folder.result
        if result is None or result.val_loss is None:
            return "diverged"
        value = self.folder.scores.get(self.metric)
        return f"validation loss {result.val_loss:.4f}" + ("" if value is None else f", {self.metric.name} {value:.4f}")
