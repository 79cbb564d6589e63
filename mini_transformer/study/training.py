"""A run of the built-in trainer, with its scores, as a study's task."""

import os
import uuid
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import ClassVar

import torch

from mini_transformer.analysis.outcomes import JUDGED
from mini_transformer.analysis.search import PlannedRun
from mini_transformer.console import warn
from mini_transformer.data.batches import evaluation_splits
from mini_transformer.errors import InputError
from mini_transformer.run import train
from mini_transformer.run.load import Run
from mini_transformer.run.spec import RunSpec
from mini_transformer.scores.lookup import FoundScore
from mini_transformer.source import trainer_hash
from mini_transformer.storage.folder import RunFolder
from mini_transformer.storage.records import Score


@dataclass(frozen=True)
class Training:
    resumes: ClassVar[bool] = True
    spec: RunSpec
    scores: list[FoundScore]
    metric: Score

    @property
    def cost(self) -> int:
        return max(self.spec.run_flops, 1)

    @property
    def process_key(self) -> object:
        """A user's code may leave anything behind in a process, and a score's would reach the next run's training."""
        if any(found.code for found in self.scores):
            return uuid.uuid4()
        variants = self.spec.variants
        return variants.code and (variants.code.trust_hash, variants.names)

    @property
    def prefix(self) -> str:
        return self.spec.prefix

    @property
    def key(self) -> str:
        return self.spec.key

    @cached_property
    def arm_key(self) -> str:
        return self.spec.changed({"optim.lr": 0, "seed": 0}).key

    @property
    def code_hash(self) -> str:
        return self.spec.code_hash

    def differences(self, folder: RunFolder) -> list[str]:
        return self.spec.differences(folder)

    def code_change(self, folder: RunFolder) -> str | None:
        return self.spec.code_change(folder)

    def for_run(self, run: PlannedRun) -> "Training":
        steps = self.spec.config.train.steps
        steps = max(steps // 2, 1) if run.stage == "halve" else steps
        spec = self.spec.changed({"optim.lr": run.lr, "seed": run.seed, "train.steps": steps})
        scores = [found for found in self.scores if run.stage in JUDGED or found.score == self.metric]
        return replace(self, spec=spec, scores=scores)

    def is_done(self, folder: RunFolder) -> bool:
        """A score may read anything, so it is measured afresh for as long as the model is there."""
        if folder.status != "finished":
            return folder.status == "diverged"
        has_model = (folder.path / "model.safetensors").exists()
        return all(not has_model and found.score in folder.scores for found in self.scores)

    def run(self, folder: RunFolder, threads: int | None, gpu: int | None) -> None:
        """Waits for a folder that is in use: a run left over from a study that was killed may still be saving."""
        if threads:
            torch.set_num_threads(threads)
        if gpu is not None:
            torch.cuda.set_device(gpu)  # for the scores too
        if folder.status != "finished":  # a run that was refused says so again
            if trainer_hash() != self.spec.trainer_hash:  # this process imported it later than the plan did
                raise InputError("mini-transformer's code has been edited since the study began. Repeat the command.")
            train.run(self.spec, lambda: folder, plots=False, wait=True, device=None if gpu is None else f"cuda:{gpu}")
        if folder.status == "finished" and self.scores:
            self._measure_scores(folder)

    def _measure_scores(self, folder: RunFolder) -> None:
        names = [found.score.name for found in self.scores]
        values = {score: value for score, value in folder.scores.items() if score.name not in names}
        variants = self.spec.variants if folder.code_hashes[-1] == self.code_hash else None  # None: the run's own copy
        for found in self.scores:
            run = Run(folder.path, self.spec.config.trust_code, variants)
            run.read_rows = partial(evaluation_splits, self.spec.corpus, self.spec.config)
            try:
                values[found.score] = found.measure(run)
            except InputError as error:
                if found.score == self.metric:
                    folder.write_scores(values)
                    raise
                warn(f"{self.spec.config.ffn.label}: {error}")
        folder.write_scores(values)

    def fraction_done(self, folder: RunFolder) -> float:
        """From the last row of the run's log, which works for a run on another machine too."""
        try:
            with (folder.path / "metrics.jsonl").open("rb") as file:
                file.seek(max(file.seek(0, os.SEEK_END) - 1024, 0))
                step = int(file.read().rpartition(b'{"step": ')[2].partition(b",")[0])
        except (OSError, ValueError):
            return 0.0
        return step / self.spec.config.train.steps

    def outcome(self, folder: RunFolder) -> str:
        result = folder.result
        if result is None or result.val_loss is None:
            return "diverged"
        value = folder.scores.get(self.metric)
        return f"validation loss {result.val_loss:.4f}" + ("" if value is None else f", {self.metric.name} {value:.5g}")
