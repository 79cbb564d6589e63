"""From a study's arms to runs: sizes matched, data prepared, and each run given its folder."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from mini_transformer.analysis.verdicts import look_counts
from mini_transformer.config.schema import Config, digest
from mini_transformer.data.batches import evaluation_fingerprint, evaluation_splits
from mini_transformer.data.cache import Corpus
from mini_transformer.data.tokenizer import planned_vocab_size
from mini_transformer.errors import InputError, VariantCrashed
from mini_transformer.model.accounting import Sizes, measure, sizes_of, sketch
from mini_transformer.model.spec import fit_parameters
from mini_transformer.storage.code import Code
from mini_transformer.storage.folder import RunFolder, find_run
from mini_transformer.storage.identity import study_name, text_key
from mini_transformer.storage.records import Place, Placed, StudyRecord
from mini_transformer.study import home
from mini_transformer.study.arms import Arm
from mini_transformer.study.spec import Spec
from mini_transformer.training.hardware import SMALL_MODEL, Hardware, pick_device
from mini_transformer.training.identify import corpus_for, identify, resolved, settle

RUNS_PER_GPU = 4  # for small models


@dataclass
class Job:
    arm: str
    stage: str
    config: Config
    corpus: Corpus
    code: Code | None  # as it was when the study started

    @property
    def folder(self) -> RunFolder:
        return RunFolder(str(self.config.run_dir))

    def __str__(self) -> str:
        return f"{self.arm} ({self.stage}, lr {self.config.optim.lr:g}, seed {self.config.seed})"


class Plan:
    def __init__(self, spec: Spec) -> None:
        self.spec, self.study = spec, spec.config
        self.looks = look_counts(self.study.seeds, self.study.max_seeds)
        for arm in spec.arms:
            if arm.resize:
                resize(arm, spec.baseline_of(arm))
            sizes = self._measure(arm, planned_vocab_size(arm.config.tokenizer))
            if sizes and self.study.launcher != "slurm":  # a login node says nothing about the others
                Hardware(arm.config).require_memory(sizes)
        by_text = {text_key(arm.config): arm.config for arm in spec.arms}
        stored = home.sample_runs(self.study.dir, self.study.name, spec.shared)
        prepared = {key: corpus_for(config, stored) for key, config in by_text.items()}
        self.corpora = {arm.name: prepared[text_key(arm.config)] for arm in spec.arms}
        measured = {arm.name: self._measure(arm, self.corpora[arm.name].meta["vocab_size"]) for arm in spec.arms}
        self.sizes = {name: sizes for name, sizes in measured.items() if sizes}
        self.identities = {arm.name: identify(arm.config, self.corpora[arm.name], arm.variants) for arm in spec.arms}
        if self.study.ladder:
            self._set_steps()
        if self.study.equal_flops:
            self._equalise_flops()
        self._find_folder()
        self._require_same_evaluation()
        self.gpus, self.workers, self.threads = 0, 1, 1
        if self.study.launcher != "slurm":
            self._share_machine()

    def _measure(self, arm: Arm, vocab_size: int) -> Sizes | None:
        """None for a variant that crashes. Its runs will fail and say why, and the other arms go on."""
        try:
            return measure(arm.config, vocab_size, arm.variants)
        except VariantCrashed:
            if arm.label == self.study.baseline:
                raise
            return None

    def _set_steps(self) -> None:
        """Every arm of a rung gets the tokens that its baseline's blocks and head call for."""
        for arm in self.spec.arms:
            base = self.spec.baseline_of(arm)
            head = base.config.model.d_model * self.corpora[base.name].meta["vocab_size"]
            tokens = self.study.tokens_per_param * (self.sizes[base.name].params["non_embedding"] + head)
            common = math.lcm(*(other.config.tokens_per_step for other in self.spec.arms))
            arm.config.train.steps = max(round(tokens / common), 1) * common // arm.config.tokens_per_step

    def _equalise_flops(self) -> None:
        def per_step(arm: Arm) -> int:
            return self.sizes[arm.name].flops["total"] * arm.config.tokens_per_step

        for arm in self.spec.arms:
            if arm.name in self.sizes:
                base = self.spec.baseline_of(arm)
                arm.config.train.steps = max(round(base.config.train.steps * per_step(base) / per_step(arm)), 1)

    def _find_folder(self) -> None:
        fingerprint = self.corpora[self.spec.baseline.name].meta["fingerprint"]
        default = Path("studies", study_name(self.study.name, self.spec.shared, fingerprint))
        names = [arm.name for arm in self.spec.arms]
        self.folder = Path(self.study.dir).expanduser() if self.study.dir else home.choose_folder(default, names)
        self.relatives = [] if self.study.dir else home.relatives(default)
        earlier = StudyRecord.read(self.folder) or (StudyRecord.read(default) if self.relatives else None)
        for arm in self.spec.arms:  # new arms must be scored on the tokens that the stored ones were
            if arm.config.train.eval_by_context is None:
                arm.config.train.eval_by_context = earlier.eval_by_context if earlier else False

    def _require_same_evaluation(self) -> None:
        def tokens(arm: Arm) -> object:
            corpus = self.corpora[arm.name]
            corpus.require(arm.config.model.context)
            return corpus.meta["tokenizer"], evaluation_fingerprint(evaluation_splits(corpus, arm.config))

        for arm in self.spec.arms:
            if tokens(arm) != tokens(base := self.spec.baseline_of(arm)):
                raise InputError(
                    f"The arms '{base.name}' and '{arm.name}' would be evaluated on different tokens, so their losses "
                    "cannot be compared. Give them the same held-out data, tokenizer and train.eval_tokens, or vary "
                    "those with study.across."
                )

    def _share_machine(self) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        device = pick_device(self.spec.baseline.config.device)
        self.gpus = torch.cuda.device_count() if device.type == "cuda" and ":" not in self.spec.shared.device else 0
        largest = max(sizes.params["total"] for sizes in self.sizes.values())
        given = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        threads = int(given) if given.isdecimal() else 0  # for each run
        if device.type == "cpu":
            room = min(
                cores // max(threads, 1),
                psutil.cpu_count(logical=False) or cores,
                psutil.virtual_memory().total // (2**30 + 64 * largest),
            )
        else:
            room = max(self.gpus, 1) * (RUNS_PER_GPU if device.type == "cuda" and largest < SMALL_MODEL else 1)
        self.workers = self.study.workers or max(room, 1)
        self.threads = threads or max(cores // self.workers, 1)  # the same for every run: it decides the rounding

    def below(self, arm: Arm) -> list[Arm]:
        """On a ladder, the same arm on the lower rungs."""
        same = [other.name for other in self.spec.arms if other.label == arm.label and self.study.ladder]
        return [
            other for other in self.spec.arms if other.name in same and same.index(other.name) < same.index(arm.name)
        ]

    def carries_lr(self, arm: Arm) -> bool:
        return len(self.below(arm)) >= (self.study.tune_rungs or math.inf)

    def lrs(self, arm: Arm, best_below: float | None = None) -> list[float]:
        """Where an arm's search starts. With one value there is no search."""
        lr, given = arm.config.optim.lr, self.study.lrs
        if arm.fixed_lr or (given is not None and "optim.lr" in arm.own):
            return [lr]
        lrs = [lr / 2, lr, lr * 2] if given is None else sorted({float(lr) for lr in given})
        if self.carries_lr(arm):
            return [best_below or lr]
        if best_below is None or len(lrs) == 1:
            return lrs
        step = lrs[1] / lrs[0]
        return [float(f"{best_below / step:.3g}"), best_below, float(f"{best_below * step:.3g}")]

    def run_count(self, arm: Arm) -> int:
        """Without extended searches and further looks."""
        tried = len(self.lrs(arm, arm.config.optim.lr if self.below(arm) else None))
        return self.study.seeds + (tried if tried > 1 else 0)

    def run_flops(self, arm: Arm) -> int:
        """Of training. An arm that could not be built is refused before its first step."""
        sizes = self.sizes.get(arm.name)
        return 3 * sizes.flops["total"] * arm.config.tokens_per_run if sizes else 0

    def run_config(self, arm: Arm, lr: float, seed: int) -> Config:
        config = resolved(arm.config, self.corpora[arm.name], arm.variants)
        config.optim.lr, config.seed = lr, seed
        config.wandb.group = config.wandb.group or self.folder.resolve().name
        return config

    def job(self, arm: Arm, lr: float, seed_number: int) -> Job:
        """Seed number 0 tunes, and those from 1 confirm."""
        config, identity = self.run_config(arm, lr, self.spec.shared.seed + seed_number), self.identities[arm.name]
        runs = self.folder.absolute() / "runs"
        for relative in self.relatives if not find_run(runs, config, identity) else ():
            if (
                (done := find_run(relative / "runs", config, identity))
                and done.ended
                and not (runs / done.path.name).exists()
            ):
                home.borrow(done.path, runs)
                break
        config.run_dir = str(settle(config, identity, runs).path)
        return Job(arm.name, "confirm" if seed_number else "tune", config, self.corpora[arm.name], arm.variants.code)

    def record(self) -> StudyRecord:
        study, arms = self.study, self.spec.arms
        return StudyRecord(
            name=study.name,
            baseline=self.spec.baseline.label,
            seeds=study.seeds,
            arms=[arm.name for arm in arms],
            runs=[],
            places={arm.name: Place(arm.label, arm.cell) for arm in arms if arm.cell},
            looks=self.looks,
            margin=study.margin,
            ladder=bool(study.ladder),
            lr_search={
                arm.name: digest(self.lrs(arm), study.extend, self.spec.shared.seed, len(self.below(arm)))
                for arm in arms
            },
            carried_lr=[arm.name for arm in arms if self.carries_lr(arm)],
            eval_by_context=bool(self.spec.baseline.config.train.eval_by_context),
        )

    def includes(self, run: Placed) -> bool:
        """Whether this study's arm of that name would make the stored run."""
        arm, folder = (
            next(arm for arm in self.spec.arms if arm.name == run.variant),
            RunFolder(self.folder / run.run_dir),
        )
        if not folder.ended:
            return True
        same_code = folder.identity.variant == self.identities[arm.name].variant
        return same_code and not folder.differences(self.run_config(arm, run.lr, run.seed), self.identities[arm.name])


def resize(arm: Arm, baseline: Arm) -> None:
    """Gives an arm the baseline's non-embedding parameters: d_model comes near, and the FFN's width does the rest."""
    config = arm.config
    target, step = measure(baseline.config, 1, baseline.variants).params["non_embedding"], 2 * config.model.n_heads
    for _ in range(3):
        scale = (target / measure(config, 1, arm.variants).params["non_embedding"]) ** 0.5
        config.model.d_model = max(round(config.model.d_model * scale / step), 1) * step
    model = sketch(config, 1, arm.variants)
    params = sizes_of(model).params
    left = target - params["non_embedding"] + params["ffn"]
    if (specs := [spec for spec in model.specs if spec.hidden]) and left > 0:
        config.ffn.hidden = fit_parameters(
            specs[0].site, specs[0].ffn, left // (1 if config.ffn.shared else len(specs))
        )
