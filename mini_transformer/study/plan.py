"""From a study's arms to its design and its runs: sizes matched, data prepared, and each run given its folder."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from mini_transformer.analysis.design import Design, DesignArm
from mini_transformer.analysis.outcomes import JUDGED
from mini_transformer.analysis.search import Run, Search
from mini_transformer.analysis.verdicts import look_counts
from mini_transformer.config.checks import changed
from mini_transformer.config.schema import Config, digest
from mini_transformer.data.batches import evaluation_fingerprint, evaluation_splits
from mini_transformer.data.tokenizer import planned_vocab_size
from mini_transformer.errors import InputError, VariantCrashed
from mini_transformer.fairness.accounting import build_on_meta, measure, sizes_of
from mini_transformer.fairness.build import GPT
from mini_transformer.fairness.treatment import treatment_notes
from mini_transformer.scores.lookup import FoundScore, find_score
from mini_transformer.storage.code import Code
from mini_transformer.storage.folder import RunFolder, find_run
from mini_transformer.storage.identity import decisive, study_name, text_key
from mini_transformer.storage.records import Place, StudyRecord, StudyRun
from mini_transformer.study import home
from mini_transformer.study.arms import Arm
from mini_transformer.study.base import BasePlan, Share
from mini_transformer.study.beyond import arms_beyond
from mini_transformer.study.job import Job
from mini_transformer.study.machine import share_machine
from mini_transformer.study.sizing import SizedArm, equal_flops_steps, resized, rung_steps
from mini_transformer.study.spec import Spec
from mini_transformer.study.stored import Stored
from mini_transformer.study.timing import Timing, equal_time_steps
from mini_transformer.training.hardware import Hardware
from mini_transformer.training.identify import corpus_for, identify, resolve_run_folder, resolved
from mini_transformer.training.replay import why_not_replayed
from mini_transformer.variants.lookup import Variants, find_variants, registered_by


class Plan(BasePlan):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.scores = self._find_scores()
        self._replayed: dict[Path, bool] = {}
        self._beyond: dict[tuple[str, str], list[str]] = {}
        self.arms = self._sized_arms()
        self.further: list[SizedArm] = []  # with options that a search has added to those of study.tune
        if self.study.ladder:
            self._set_steps(
                lambda arm, base: rung_steps(arm, base, self.arms, self.study.tokens_per_param),
                "study.tokens_per_param",
            )
        if self.study.equal_flops:
            self._set_steps(equal_flops_steps, "study.equal_flops")

        self.folder, self.relatives = self._find_folder()
        earlier = StudyRecord.read(self.folder) or (StudyRecord.read(self.relatives[0]) if self.relatives else None)
        self._evaluate_like(earlier)
        self.share = Share()
        if self.study.launcher != "slurm":
            largest = max(arm.sizes.params["total"] for arm in self.arms if arm.sizes)
            self.share = share_machine(self.baseline.config.device, largest, self.study.workers)
        self.timed_steps: dict[str, int] = {}
        self.timing_errors: dict[str, float] = {}
        if self.study.equal_time:
            self._set_equal_time([spec.stored, earlier] if earlier else [spec.stored])
        self.split = "test" if all(arm.corpus.meta["tokens"]["test"] > 1 for arm in self.arms) else "val"
        self.design = self._design()
        if self.study.tune:
            self.stored_results()  # which adds the options that a stored search went on to
        self.fingerprints = sorted({arm.identity.data for arm in self.arms})
        if spec.stored.text and spec.stored.text != self.fingerprints:
            self.notes.append("The tokens differ from those of the study that this one repeats, and so will the table.")

    def _find_scores(self) -> list[FoundScore]:
        """It sets the metric too."""
        study, modules = self.study, self.spec.modules
        names = [name for name in dict.fromkeys([study.metric, *study.scores]) if name != "loss"]
        if names:
            for module in filter(
                None, [self.spec.shared.ffn.module, *(arm.config.ffn.module for arm in self.spec.arms)]
            ):
                registered_by(module, modules)
        scores = [find_score(name, modules.values(), name == study.metric) for name in names]
        if study.metric != "loss":
            self.metric = scores[0].score
        return scores

    def _set_equal_time(self, records: list[Stored | StudyRecord]) -> None:
        """Arms are timed once, since other steps would be other runs."""

        def key(arm: SizedArm) -> str:
            pair = arm, self.baseline_of(arm)
            return digest([(decisive(one.config), one.identity.variant) for one in pair])

        others = [arm for arm in self.arms if arm.sizes and arm is not self.baseline_of(arm)]
        for arm in others:
            timed = key(arm)
            if record := next((record for record in records if timed in record.timed_steps), None):
                timing = Timing(record.timed_steps[timed], record.timing_errors.get(arm.name, 0.0))
            elif self.study.launcher == "slurm":
                raise InputError("study.equal_time cannot time arms on a login node. Run the study on a compute node.")
            else:
                timing = equal_time_steps(arm, self.baseline_of(arm), self.share.threads)
            self.timed_steps[timed] = timing.steps
            if not arm.sets("train.steps"):
                self.timing_errors[arm.name] = max(timing.error, self.timing_errors.get(arm.name, 0.0))
        self._set_steps(lambda arm, base: self.timed_steps.get(key(arm), arm.config.train.steps), "study.equal_time")

    def baseline_of(self, arm: Arm) -> SizedArm:
        return next(other for other in self.arms if (other.label, other.cell) == (self.study.baseline, arm.cell))

    @property
    def baseline(self) -> SizedArm:
        return self.baseline_of(self.arms[0])

    def cost(self, arm: str) -> int:
        return max(next(other.run_flops for other in self.arms if other.name == arm), 1)

    def arm_of(self, run: Run) -> SizedArm:
        return next(arm for arm in (*self.arms, *self.further) if (arm.name, arm.tuned) == (run.arm, run.tuned))

    def _sized_arms(self) -> list[SizedArm]:
        """A model that cannot fit is refused before any text is read."""
        with_code = [self._with_code(arm) for arm in self.spec.arms]
        if self.study.launcher != "slurm":  # a login node says nothing about the others
            for arm, variants in with_code:
                if model := self._on_meta(arm, variants, planned_vocab_size(arm.config.tokenizer)):
                    Hardware(arm.config).require_memory(sizes_of(model))

        stored = home.sample_runs(self.study.dir, self.study.name, self.spec.shared)
        by_text = {text_key(arm.config): arm.config for arm in self.spec.arms}
        corpora = {key: corpus_for(config, stored) for key, config in by_text.items()}
        arms = []
        for arm, variants in with_code:
            corpus = corpora[text_key(arm.config)]
            identity = identify(arm.config, corpus, variants)
            model = self._on_meta(arm, variants, corpus.meta["vocab_size"])
            sizes, notes = (sizes_of(model), treatment_notes(model)) if model else (None, [])
            arms.append(
                SizedArm(**vars(arm), variants=variants, corpus=corpus, identity=identity, notes=notes, sizes=sizes)
            )
        return arms

    def _with_code(self, arm: Arm) -> tuple[Arm, Variants]:
        """The arm, resized if it asks for that, and its variants."""
        variants = find_variants(arm.config, self.spec.modules)
        if variants.code and variants.code.entry not in variants.code.files:
            raise InputError(
                f"A study's workers cannot be sent ffn={arm.config.ffn.label}. "
                "Put it in a file, and name that as ffn.module."
            )
        if arm.resize:
            baseline = self.spec.baseline_of(arm).config
            target = measure(baseline, 1, find_variants(baseline, self.spec.modules)).params["non_embedding"]
            arm = replace(arm, config=resized(arm.config, variants, target))
        return arm, variants

    def _on_meta(self, arm: Arm, variants: Variants, vocab_size: int) -> GPT | None:
        try:
            return build_on_meta(arm.config, vocab_size, variants)
        except VariantCrashed:
            if arm.label == self.study.baseline:
                raise
            return None

    def _set_steps(self, steps_of: Callable[[SizedArm, SizedArm], int], rule: str) -> None:
        """`steps_of` takes an arm and its baseline. An arm's own train.steps is more specific, and stays."""
        arms = []
        for arm in self.arms:
            if arm.sets("train.steps") and (self.study.ladder or arm.label != self.study.baseline):
                self.notes.append(f"{arm.label} keeps its own train.steps, so {rule} does not apply to it.")
            elif arm.sizes:
                steps = steps_of(arm, self.baseline_of(arm))
                arm = replace(arm, config=changed(arm.config, {"train.steps": steps}))
            arms.append(arm)
        self.arms = arms

    def _find_folder(self) -> tuple[Path, list[Path]]:
        """The study's folder, and those of the studies whose runs it may copy."""
        if self.study.dir:
            return Path(self.study.dir).expanduser(), []
        default = Path("studies", study_name(self.study.name, self.spec.shared, self.baseline.identity.data))
        return home.choose_folder(default, [arm.name for arm in self.arms]), home.relatives(default)

    def _evaluate_like(self, earlier: StudyRecord | None) -> None:
        """New arms are scored on the tokens that the stored ones were, and each arm on its baseline's."""
        inherited = {"train.eval_by_context": bool(earlier and earlier.eval_by_context)}
        for i, arm in enumerate(self.arms):
            if arm.config.train.eval_by_context is None:
                self.arms[i] = replace(arm, config=changed(arm.config, inherited))

        def tokens(arm: SizedArm) -> object:
            arm.corpus.require(arm.config.model.context)
            return arm.identity.tokenizer, evaluation_fingerprint(evaluation_splits(arm.corpus, arm.config))

        for arm in self.arms:
            if tokens(arm) != tokens(base := self.baseline_of(arm)):
                raise InputError(
                    f"The arms '{base.name}' and '{arm.name}' would be evaluated on different tokens, so their losses "
                    "cannot be compared. Give them the same held-out data, tokenizer and train.eval_tokens, or vary "
                    "those with study.across."
                )

    def _design(self) -> Design:
        study, arms = self.study, []
        for name, arm in {arm.name: arm for arm in self.arms}.items():
            grids = {other.tuned: self.lrs(other) for other in self.arms if other.name == name}
            below = self._below(arm)
            carries_lr = len(below) >= (study.tune_rungs or math.inf)
            search = Search(grids, self.extend, partial(self._options_beyond, name))
            place = name, self.baseline_of(arm).name, search, below[-1] if below else None
            arms.append(DesignArm(*place, carries_lr, timing_error=self.timing_errors.get(name, 0.0)))
        looks = look_counts(study.seeds, study.max_seeds)
        return Design(arms, looks, study.margin, self.spec.shared.seed)

    def _options_beyond(self, name: str, tuned: str) -> list[str]:
        """The combinations a step past the edges of study.tune at which `tuned` lies. They join `self.further`."""
        if self.study.tune_rungs:  # the rungs above could not take them over
            return []
        if (name, tuned) not in self._beyond:
            known = [arm for arm in (*self.arms, *self.further) if arm.name == name]
            found = list(arms_beyond(next(arm for arm in known if arm.tuned == tuned), known))
            self.further += found
            self._beyond[name, tuned] = [arm.tuned for arm in found]
        return self._beyond[name, tuned]

    def _below(self, arm: Arm) -> list[str]:
        """On a ladder, the same arm on the lower rungs."""
        if not self.study.ladder:
            return []
        rungs = list(dict.fromkeys(other.name for other in self.arms if other.label == arm.label))
        return rungs[: rungs.index(arm.name)]

    def lrs(self, arm: Arm) -> list[float]:
        """Where an arm's search starts. With one value there is no search."""
        lr, given = arm.config.optim.lr, self.study.lrs
        if arm.lr_is_in_name or (given is not None and "optim.lr" in arm.own):
            return [lr]
        if given is None:
            return [lr / 2, lr, lr * 2]
        return sorted({float(lr) for lr in given})

    def run_config(self, arm: SizedArm, run: Run | StudyRun) -> Config:
        group = arm.config.wandb.group or self.folder.resolve().name
        config = resolved(arm.config, arm.corpus, arm.variants)
        steps = max(config.train.steps // 2, 1) if run.stage == "halve" else config.train.steps
        return changed(config, {"optim.lr": run.lr, "seed": run.seed, "train.steps": steps, "wandb.group": group})

    def job(self, run: Run) -> Job:
        arm, runs = self.arm_of(run), self.folder.absolute() / "runs"
        config = self.run_config(arm, run)
        if (found := self.stored(run)) and found.path.parent != runs:
            home.borrow_run(found, runs)
        config, folder = resolve_run_folder(config, arm.identity, runs, partial(self._replays, arm))
        config = changed(config, {"run_dir": str(folder.path)})
        scores = [found for found in self.scores if run.stage in JUDGED or found.score == self.metric]
        return Job(run, folder, config, arm.corpus, arm.variants.code, arm.identity.witness, scores, self.metric)

    def stored(self, run: Run) -> RunFolder | None:
        arm = self.arm_of(run)
        config = self.run_config(arm, run)
        for study in dict.fromkeys([self.folder, *self.relatives]):
            found = find_run(study.absolute() / "runs", config, arm.identity, partial(self._replays, arm))
            if found and (found.ended or study == self.folder):
                return found
        return None

    def _replays(self, arm: SizedArm, folder: RunFolder) -> bool:
        path = folder.path.resolve()
        if path not in self._replayed:
            self._replayed[path] = not why_not_replayed(folder, arm.variants)
        return self._replayed[path]

    def arm_that_makes(self, run: StudyRun, study_folder: Path, under_any_name: bool = False) -> str | None:
        folder = RunFolder(study_folder / run.run_dir)
        if not folder.is_claimed:  # another trainer's
            return None
        for arm in *self.arms, *self.further:
            if not under_any_name and (arm.name, arm.tuned) != (run.variant, run.tuned):
                continue
            same_code = arm.identity.is_of_the_code_of(folder.identity)
            if same_code and not folder.differences(self.run_config(arm, run), arm.identity):
                return arm.name if self._replays(arm, folder) else None
        return None

    @property
    def codes(self) -> list[Code]:
        """All of the user's code that the study runs."""
        used = [*(arm.variants.code for arm in self.arms), *(found.code for found in self.scores)]
        return [code for code in used if code]

    def record(self) -> StudyRecord:
        sized = {arm.name: arm for arm in self.arms}
        return replace(
            self._record_of_design(),
            places={name: Place(arm.label, arm.cell) for name, arm in sized.items() if arm.cell},
            ladder=bool(self.study.ladder),
            lr_search={arm.name: self._search_digest(arm, sized[arm.name]) for arm in self.design.arms},
            eval_by_context=bool(self.baseline.config.train.eval_by_context),
            scores=[found.score for found in self.scores],
            timed_steps=self.timed_steps,
        )

    def _search_digest(self, arm: DesignArm, sized: SizedArm) -> str:
        """Stored studies hold these, so an arm without options must keep the digest that it has."""
        grids = {other.tuned: self.lrs(other) for other in self.arms if other.name == arm.name}
        lrs = [sized.config.optim.lr] if arm.carries_lr else grids.get("", grids)
        return digest(lrs, self.extend, self.design.tuning_seed, len(self._below(sized)))
