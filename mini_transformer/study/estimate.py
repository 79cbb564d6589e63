"""What a study is likely to cost: its runs, FLOPs, disk space and time."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, fields
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from mini_transformer.config.schema import Settings
from mini_transformer.console import progress
from mini_transformer.data.batches import evaluation_splits
from mini_transformer.errors import InputError
from mini_transformer.formats import read_json
from mini_transformer.run.spec import RunSpec
from mini_transformer.stats.search import PlannedRun
from mini_transformer.storage.files import write_record
from mini_transformer.storage.folder import RunFolder
from mini_transformer.study.plan import Plan
from mini_transformer.study.sizing import warmed_up_trainer
from mini_transformer.study.training import Training
from mini_transformer.study.workers import Job, Workers
from mini_transformer.training.device import Hardware, pick_device

SEARCH_WAVES = 5  # a wave is the runs that can be made at once; a search usually takes this many
SECONDS_AROUND_A_RUN = 0.4  # to build, check and save its model
MINIATURE_FLOPS, MINIATURE_TOKENS = 2e10, 1024  # on a CPU, a step that takes more FLOPs is timed on so many tokens
TIMED_ARMS, TIMED_SECONDS = 16, 0.4  # the costliest arms are timed for this long, and the others scaled by FLOPs
TIMING = "timing.json"


def runs_of(plan: Plan) -> dict[str, Training]:
    """Each arm's run, by name."""
    return {arm.name: task for arm, task in reversed(plan.tasks.items()) if isinstance(task, Training)}


def over_all_runs(plan: Plan, cost: Callable[[Training], float]) -> float:
    runs = runs_of(plan)
    return sum(plan.design.likely_runs(arm) * cost(runs[arm.name]) for arm in plan.design.arms)


def folder_bytes(run: RunSpec) -> float:
    """A run keeps its model, a checkpoint with the optimiser's state, and its logs."""
    params = run.sizes.params if run.sizes else {"total": 0, "embedding": 0}
    second_moments = params["embedding" if run.config.optim.name == "muon" else "total"]
    return 4 * (3 * params["total"] + second_moments) + 180 * run.config.train.steps + 60 * run.vocab_size


def study_seconds(plan: Plan, training_seconds: Mapping[str, float]) -> float:
    """The time for all the runs, from that of one run of each arm. Workers wait as each wave ends."""
    seconds = {name: taken + SECONDS_AROUND_A_RUN for name, taken in training_seconds.items()}
    arms, workers = plan.design.arms, plan.share.workers
    work = sum(plan.design.likely_runs(arm) * seconds[arm.name] for arm in arms)
    looks = len(plan.design.looks)
    waves = looks + (SEARCH_WAVES + looks - 1) * any(arm.is_searched for arm in arms)
    return work / workers + waves * statistics.fmean(seconds.values()) * (1 - 1 / workers)


def likely_seconds(plan: Plan) -> float:
    """Times a few steps in the study's own workers, all at once, since runs side by side slow one another."""
    runs, timed, errors = runs_of(plan), {}, []
    costliest = sorted((name for name in runs if runs[name].sizes), key=lambda name: -runs[name].run_flops)
    count = math.ceil(min(TIMED_ARMS, len(costliest)) / plan.share.workers) * plan.share.workers
    with TemporaryDirectory() as scratch, closing(Workers(plan.share)) as pool, progress("Timing", count) as update:
        jobs = []
        for number, name in zip(range(count), itertools.cycle(costliest)):
            task = _StepTiming(**{field.name: getattr(runs[name], field.name) for field in fields(Training)})
            jobs.append(Job(PlannedRun(name, "time", 0, 0), task, RunFolder(Path(scratch, str(number)))))
        for job, ended in (outcome for outcomes, _ in pool.run(jobs) for outcome in outcomes):
            if ended.error:  # its runs will fail too, and say why
                errors.append(f"{job.run.arm} cannot be timed: {ended.error}")
            else:
                timed[job.run.arm] = read_json(job.folder.path / TIMING)["seconds"]
            update(len(timed), job.run.arm)
    if not timed:
        raise InputError(errors[0])
    seconds_per_flop = statistics.median(timed[name] / runs[name].run_flops for name in timed)
    return study_seconds(plan, {name: seconds_per_flop * run.run_flops for name, run in runs.items()} | timed)


def _steps_with_evaluation(run: Training) -> float:
    """A forward pass counts as a third of a step, and a score as one evaluation."""
    train, rows = run.config.train, len(evaluation_splits(run.corpus, run.config)["val"].rows[0])
    evaluations = 2 + len(run.scores) + ((train.steps - 1) // train.eval_every if train.eval_every else 0)
    return train.steps + evaluations * rows / train.batch_size / 3


@dataclass(frozen=True, eq=False, kw_only=True)
class _StepTiming(Training):
    """A task that trains nothing, and writes down how long the steps of its run would take, uncompiled."""

    def run(self, folder: RunFolder, threads: int | None, gpu: int | None) -> None:
        torch.set_num_threads(threads or torch.get_num_threads())
        device = self.config.device if gpu is None else f"cuda:{gpu}"
        small = self.changed({"compile": "false", "device": device, **self._miniature()})
        with Hardware(small.config).activate():
            trainer = warmed_up_trainer(small, {})
            with small.variants.running():
                seconds = _median_seconds(lambda: trainer.train_step(1).grad_norm.cpu())
                # The optimiser's time does not grow with the batch, so only the passes are scaled by it.
                if more_batches := self.config.train.batch_size / small.config.train.batch_size - 1:
                    seconds += more_batches * _median_seconds(lambda: trainer.gradients(trainer.inputs(1)[0]))
        assert self.sizes and small.sizes
        seconds *= self.sizes.flops["total"] / small.sizes.flops["total"]
        folder.path.mkdir()
        write_record(folder.path / TIMING, {"seconds": seconds * _steps_with_evaluation(self)})

    def _miniature(self) -> Settings:
        """One layer and a few sequences."""
        config = self.config
        if self.step_flops <= MINIATURE_FLOPS or pick_device(config.device).type != "cpu":
            return {}
        return {
            "model.n_layers": 1,
            "ffn.ratio": config.ratios[0],
            "ffn.layers": config.ffn.layers and config.ffn.layers[:1],
            "train.batch_size": min(math.ceil(MINIATURE_TOKENS / config.model.context), config.train.batch_size),
        }


def _median_seconds(action: Callable[[], object]) -> float:
    times: list[float] = []
    while sum(times) < TIMED_SECONDS:
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return statistics.median_low(times)
