"""From a study's arms to runs: sizes matched, data prepared, and an estimate of the time."""

import os
import time
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil
import torch

from mini_transformer.config.schema import Config, digest
from mini_transformer.console import duration, say, show_table
from mini_transformer.data.batches import evaluation_fingerprint, evaluation_rows, evaluation_splits
from mini_transformer.data.cache import Corpus, prepare
from mini_transformer.data.tokenizer import planned_vocab_size
from mini_transformer.errors import InputError
from mini_transformer.model.accounting import measure
from mini_transformer.model.registry import VARIANTS, load_module, names_in_use, variant
from mini_transformer.model.widths import fit_width
from mini_transformer.storage.files import slug
from mini_transformer.storage.folder import RunFolder
from mini_transformer.storage.identity import run_name, settings_digest
from mini_transformer.study.spec import Arm, Spec
from mini_transformer.training.hardware import SMALL_MODEL, Hardware
from mini_transformer.training.run import identity, resolved
from mini_transformer.training.step import Trainer

RUNS_PER_GPU = 4  # for small models


@dataclass
class Job:
    arm: str
    stage: str
    config: Config
    corpus: Corpus

    @property
    def folder(self) -> RunFolder:
        return RunFolder(str(self.config.run_dir))

    def __str__(self) -> str:
        return f"{self.arm} ({self.stage}, lr {self.config.optim.lr:g}, seed {self.config.seed})"


class Plan:
    def __init__(self, spec: Spec) -> None:
        self.spec, self.study = spec, spec.config
        for arm in spec.arms:
            _name_as_variant(arm)
        for arm in spec.arms:
            if arm.resize:
                resize(arm.config, spec.baseline.config)
            Hardware(arm.config).require_memory(measure(arm.config, planned_vocab_size(arm.config.tokenizer)))
        self.corpora = self._prepare()
        self.sizes = {arm.name: measure(arm.config, self.corpora[arm.name].meta["vocab_size"]) for arm in spec.arms}
        fingerprint = self.corpora[spec.baseline.name].meta["fingerprint"]
        default = Path("studies", f"{slug(self.study.name)}-{settings_digest(spec.shared, fingerprint)}")
        self.folder = Path(self.study.dir or default).expanduser()

        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        device = Hardware(spec.baseline.config).device
        self.gpus = torch.cuda.device_count() if device.type == "cuda" and ":" not in spec.shared.device else 0
        largest = max(sizes.params["total"] for sizes in self.sizes.values())
        if device.type == "cpu":
            room = min(
                cores, psutil.cpu_count(logical=False) or cores, psutil.virtual_memory().total // (2**30 + 64 * largest)
            )
        else:
            room = max(self.gpus, 1) * (RUNS_PER_GPU if device.type == "cuda" and largest < SMALL_MODEL else 1)
        self.workers = self.study.workers or max(room, 1)
        self.threads = max(cores // self.workers, 1)  # the same for every run, since it decides the rounding

    def _prepare(self) -> dict[str, Corpus]:
        by_settings: dict[str, Corpus] = {}
        corpora, evaluations = {}, {}
        for arm in self.spec.arms:
            key = digest(asdict(arm.config.data), asdict(arm.config.tokenizer))
            corpora[arm.name] = corpus = by_settings[key] = by_settings.get(key) or prepare(arm.config)
            corpus.require(arm.config.model.context)
            evaluations[corpus.meta["tokenizer"], evaluation_fingerprint(evaluation_splits(corpus, arm.config))] = arm
        if len(evaluations) > 1:
            first, second = list(evaluations.values())[:2]
            raise InputError(
                f"The arms '{first.name}' and '{second.name}' would be evaluated on different tokens, so their losses "
                "cannot be compared. Give them the same held-out data, tokenizer and train.eval_tokens."
            )
        return corpora

    def job(self, arm: Arm, lr: float, seed_number: int) -> Job:
        """Seed number 0 tunes, and those from 1 confirm."""
        corpus = self.corpora[arm.name]
        config = resolved(arm.config, corpus)
        config.optim.lr, config.seed = lr, self.spec.shared.seed + seed_number
        config.wandb.group = config.wandb.group or self.folder.resolve().name
        config.run_dir = str(self.folder.absolute() / "runs" / run_name(config, identity(config, corpus)))
        return Job(arm.name, "confirm" if seed_number else "tune", config, corpus)

    def run_count(self, arm: Arm) -> int:
        return self.study.seeds + (len(arm.lrs) if len(arm.lrs) > 1 else 0)

    def show(self) -> None:
        base = self.sizes[self.spec.baseline.name]
        rows = []
        for arm in self.spec.arms:
            sizes = self.sizes[arm.name]
            change = sizes.params["non_embedding"] / base.params["non_embedding"] - 1
            size = f"{sizes.params['non_embedding']:,} ({change:+.1%})"
            lrs = " ".join(f"{lr:g}" for lr in arm.lrs)
            rows.append((arm.name, str(sizes.ffn_hidden), size, f"{sizes.flops['total']:,}", lrs))
        show_table(("Arm", "FFN width", "Non-embedding parameters", "FLOPs/token", "LRs"), rows)
        extra = self.study.extend * sum(len(arm.lrs) > 1 for arm in self.spec.arms)
        where = f"{self.workers} at a time" if self.study.launcher == "local" else "through submitit"
        say(
            f"Plan: {sum(map(self.run_count, self.spec.arms))} runs, and up to {extra} more if grids are extended, "
            f"{where}. Baseline: {self.spec.baseline.name}. Seeds: {self.study.seeds}. Folder: {self.folder}"
        )
        config = self.spec.baseline.config
        if config.train.steps * config.tokens_per_step > self.corpora[self.spec.baseline.name].meta["tokens"]["train"]:
            say("Warning: these runs will repeat their data.", "yellow")

    def estimate(self) -> None:
        """Times a few real steps of each arm, as one worker would run them."""
        threads = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        try:
            seconds = sum(self.run_count(arm) * self._run_seconds(arm) for arm in self.spec.arms)
        finally:
            torch.set_num_threads(threads)
        side_by_side = self.gpus or self.workers
        say(f"Estimated time from the start on this machine: {duration(seconds / side_by_side)}, uncompiled.")

    def _run_seconds(self, arm: Arm) -> float:
        config, corpus = deepcopy(arm.config), self.corpora[arm.name]
        config.compile = "false"
        hardware, train = Hardware(config), config.train
        with hardware.activate():
            trainer = Trainer(config, hardware, corpus.tokens("train"), corpus.meta["vocab_size"])
            step = min(_timed_steps(trainer, range(1, 6)))
        evaluations = 2 + ((train.steps - 1) // train.eval_every if train.eval_every else 0)
        evaluated = evaluations * len(evaluation_rows(corpus.tokens("val"), config)[0]) / train.batch_size
        return step * (train.steps + evaluated / 3)  # a forward pass is a third of a step


def _timed_steps(trainer: Trainer, steps: range) -> Iterable[float]:
    for step in steps:
        began = time.perf_counter()
        trainer.train_step(step).grad_norm.cpu()
        yield time.perf_counter() - began


def _name_as_variant(arm: Arm) -> None:
    """An arm called `swiglu` that only sets, say, a ratio is a SwiGLU."""
    ffn = arm.config.ffn
    if ffn.module:
        load_module(ffn.module)
    if not arm.sets_ffn and arm.name.split(" ")[0] in VARIANTS:
        ffn.name = arm.name.split(" ")[0]
    variant(ffn)
    if not ffn.module and any(VARIANTS[name].__module__ == "__main__" for name in names_in_use(ffn)):
        raise InputError(
            f"A study's workers cannot import ffn={ffn.name}. Put it in a file, and name that as ffn.module."
        )


def resize(config: Config, baseline: Config) -> None:
    """Gives `config` the baseline's non-embedding parameters: d_model comes near, and the FFN's width does the rest."""
    target, step = measure(baseline, 1).params["non_embedding"], 2 * config.model.n_heads
    for _ in range(3):
        scale = (target / measure(config, 1).params["non_embedding"]) ** 0.5
        config.model.d_model = max(round(config.model.d_model * scale / step), 1) * step
    params = measure(config, 1).params
    left = target - params["non_embedding"] + params["ffn"]
    if params["ffn"] and left > 0:
        config.ffn.hidden = fit_width(config, left // (1 if config.ffn.shared else config.model.n_layers))
