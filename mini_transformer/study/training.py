"""A run of the built-in trainer, with its scores, as a study's task."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import ClassVar

import torch

from mini_transformer.config.schema import MATCH_TOLERANCE, changed
from mini_transformer.console import warn
from mini_transformer.data.batches import evaluation_splits
from mini_transformer.errors import InputError
from mini_transformer.run import train
from mini_transformer.run.load import Run
from mini_transformer.run.spec import RunSpec
from mini_transformer.source import trainer_hash
from mini_transformer.stats.search import PlannedRun
from mini_transformer.storage.folder import RunFolder
from mini_transformer.storage.records import Score
from mini_transformer.study.arms import ArmConfig, Point, tag
from mini_transformer.study.records import JUDGED
from mini_transformer.study.scores import FoundScore


@dataclass(frozen=True, eq=False, kw_only=True)
class Training(RunSpec):
    resumes: ClassVar[bool] = True
    scores: list[FoundScore]
    metric: Score

    @property
    def cost(self) -> int:
        return max(self.run_flops, 1)

    @property
    def process_key(self) -> object:
        """A user's code may leave anything behind in a process, and a score's would reach the next run's training."""
        if any(found.code for found in self.scores):
            return uuid.uuid4()
        variants = self.variants
        return variants.code and (variants.code.trust_hash, variants.names)

    @cached_property
    def arm_key(self) -> str:
        return self.changed({"optim.lr": 0, "seed": 0}).key

    def for_run(self, run: PlannedRun) -> "Training":
        steps = self.config.train.steps
        steps = max(steps // 2, 1) if run.stage == "halve" else steps
        gain = self.config.ffn.gain * run.gain
        config = changed(self.config, {"optim.lr": run.lr, "seed": run.seed, "train.steps": steps, "ffn.gain": gain})
        scores = [found for found in self.scores if run.stage in JUDGED or found.score == self.metric]
        return replace(self, config=config, scores=scores)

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
            if trainer_hash() != self.trainer_hash:  # this process imported it later than the plan did
                raise InputError("mini-transformer's code has been edited since the study began. Repeat the command.")
            train.run(self, lambda: folder, plots=False, wait=True, device=None if gpu is None else f"cuda:{gpu}")
        if folder.status == "finished" and self.scores:
            self._measure_scores(folder)

    def _measure_scores(self, folder: RunFolder) -> None:
        names = [found.score.name for found in self.scores]
        values = {score: value for score, value in folder.scores.items() if score.name not in names}
        variants = self.variants if folder.code_hashes[-1] == self.code_hash else None  # None: the run's own copy
        for found in self.scores:
            run = Run(folder.path, self.config.trust_code, variants)
            run.read_splits = partial(evaluation_splits, self.corpus, self.config)
            try:
                values[found.score] = found.measure(run)
            except InputError as error:
                if found.score == self.metric:
                    folder.write_scores(values)
                    raise
                warn(f"{self.config.ffn.label}: {error}")
        folder.write_scores(values)

    def fraction_done(self, folder: RunFolder) -> float:
        """Reads the last row of the run's log, which works for a run on another machine too."""
        try:
            with (folder.path / "metrics.jsonl").open("rb") as file:
                file.seek(max(file.seek(0, os.SEEK_END) - 1024, 0))
                step = int(file.read().rpartition(b'{"step": ')[2].partition(b",")[0])
        except (OSError, ValueError):
            return 0.0
        return step / self.config.train.steps

    def outcome(self, folder: RunFolder) -> str:
        result = folder.result
        if result is None or result.val_loss is None:
            return "diverged"
        value = folder.scores.get(self.metric)
        return f"validation loss {result.val_loss:.4f}" + ("" if value is None else f", {self.metric.name} {value:.5g}")


def arms_beyond(best: ArmConfig, task: Training, known: list[ArmConfig]) -> Iterator[tuple[ArmConfig, Training]]:
    """`known` are all of one arm's combinations. A new one must build and run, at the same size and cost."""
    settings, tags = best.tuned_point.settings, best.tuned_point.tags
    for key in tags:
        if not re.fullmatch(r"(ffn|optim)(\.options)?\.\w+", key) or (value := _next_value(key, best, known)) is None:
            continue
        with suppress(InputError):
            run = task.changed({key: value})
            point = Point(settings | {key: value}, tags | {key: tag(key, value, [])})
            if run.sizes and _costs_the_same(run, task):
                yield replace(best, tuned_point=point, config=changed(best.config, {key: value})), run


def _next_value(key: str, best: ArmConfig, known: list[ArmConfig]) -> float | None:
    """The last step again, as a factor if the values are above 0. Whole numbers stay whole."""
    values, edge = [arm.tuned_point.settings[key] for arm in known], best.tuned_point.settings[key]
    if not all(type(value) in (int, float) for value in values) or len(values := sorted(set(values))) < 2:
        return None
    if edge not in (values[0], values[-1]):
        return None
    inner = values[1] if edge == values[0] else values[-2]
    value = edge * edge / inner if min(edge, inner) > 0 else 2 * edge - inner
    value = round(value) if all(type(value) is int for value in values) else float(f"{value:.3g}")
    has_changed_sign = value < 0 <= values[0] or value == 0 < values[0]
    return None if value in values or has_changed_sign else value


def _costs_the_same(arm: RunSpec, best: RunSpec) -> bool:
    assert arm.sizes and best.sizes
    changes = arm.sizes.params["ffn"] / max(best.sizes.params["ffn"], 1) - 1, arm.run_flops / best.run_flops - 1
    return abs(changes[0]) <= MATCH_TOLERANCE and changes[1] <= MATCH_TOLERANCE
