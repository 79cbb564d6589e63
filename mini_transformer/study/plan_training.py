"""The plan for the built-in trainer: each arm's run is resolved once, with its size, steps and precision."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

import psutil
import torch

from mini_transformer.config.schema import Config, changed, digest
from mini_transformer.data.cache import prepare
from mini_transformer.errors import InputError, VariantCrashed
from mini_transformer.fairness.accounting import measure
from mini_transformer.fairness.build import GPT
from mini_transformer.fairness.checks import depends_on_gain
from mini_transformer.isolation import alone
from mini_transformer.plugins.lookup import Variants, find_variants, registered_by
from mini_transformer.run.spec import RunSpec, require_memory, resolve
from mini_transformer.storage.folder import RunFolder
from mini_transformer.storage.records import Score
from mini_transformer.storage.reuse import run_key, study_name
from mini_transformer.study.arms import ArmConfig
from mini_transformer.study.plan import Plan
from mini_transformer.study.records import StudyRecord
from mini_transformer.study.scores import FoundScore, find_score
from mini_transformer.study.sizing import Timing, equal_flops_steps, equal_time_steps, resized, rung_steps
from mini_transformer.study.spec import StudySpec
from mini_transformer.study.store import Store
from mini_transformer.study.training import Training, arms_beyond
from mini_transformer.study.workers import Share
from mini_transformer.training.device import SMALL_MODEL, native_precision, pick_device

Runs = dict[ArmConfig, Training]
RUNS_PER_GPU = 4  # for small models
PRELOAD = ("torch", "scipy.special", "hydra", "rich.progress", "tokenizers")


def plan_training(spec: StudySpec) -> Plan:
    study, notes = spec.config, list(spec.notes)
    scores = _find_scores(spec)
    metric = Score() if study.metric == "loss" else scores[0].score
    models = {arm: _model(spec, arm) for arm in spec.arms}

    by_text = {_text_key(arm.config): arm.config for arm in spec.arms}
    corpora = {key: prepare(config) for key, config in by_text.items()}
    name = study_name(study.name, spec.shared, corpora[_text_key(spec.baseline.config)].meta["fingerprint"])
    store = Store(study.dir, name, [arm.name for arm in spec.arms])
    earlier = store.earlier or next(iter(store.siblings.values()), None)
    precision = _precision(spec, earlier)
    runs: Runs = {}
    for arm, (config, variants) in models.items():
        run = resolve(_filled_in(config, precision, store.folder), corpora[_text_key(config)], variants)
        runs[arm] = Training(**vars(run), scores=scores, metric=metric)
    _require_same_evaluation(spec, runs)
    if spec.shared.reuse == "any_code":
        _require_stored_tokens(store, runs)

    share = Share()
    if study.launcher != "slurm":
        largest = max(run.sizes.params["total"] for run in runs.values() if run.sizes)
        share = share_machine(spec.baseline.config.device, largest, study.workers)
    if study.ladder:
        runs = _with_steps(spec, runs, partial(rung_steps, spec, runs), "study.tokens_per_param", notes)
    if study.equal_flops:
        runs = _with_steps(spec, runs, partial(equal_flops_steps, spec, runs), "study.equal_flops", notes)
    timings = _timings(spec, runs, earlier, store, share.threads) if study.equal_time else {}
    timed_steps = {_timing_key(spec, runs, arm): timing.steps for arm, timing in timings.items()}
    if timings:
        steps = {arm: run.config.train.steps for arm, run in runs.items()} | {a: t.steps for a, t in timings.items()}
        runs = _with_steps(spec, runs, steps.__getitem__, "study.equal_time", notes)

    texts = sorted({run.inputs.data for run in runs.values()})
    if spec.stored.text and spec.stored.text != texts:
        notes.append("The tokens differ from those of the study that this one repeats, and so will the table.")
    codes = [*(run.variants.code for run in runs.values()), *(found.code for found in scores)]
    facts = {
        "precision": precision,
        "scores": [found.score for found in scores],
        "timed_steps": timed_steps,
        "budgets": dict(store.earlier.budgets) if store.earlier else {},
    }
    return Plan(
        spec,
        dict(runs),
        store,
        share,
        notes,
        facts,
        metric,
        split="test" if all(corpus.meta["tokens"]["test"] > 1 for corpus in corpora.values()) else "val",
        timing_errors=_timing_errors(timings),
        gains={arm.name: arm.gains for arm, run in runs.items() if arm.gains and _gain_matters(run)},
        codes=[code for code in codes if code],
        texts=texts,
        beyond=None if study.tune_rungs else arms_beyond,  # the rungs above could not take them over
    )


def _find_scores(spec: StudySpec) -> list[FoundScore]:
    """The metric comes first."""
    names = [name for name in dict.fromkeys([spec.config.metric, *spec.config.scores]) if name != "loss"]
    for config in (spec.shared, *(arm.config for arm in spec.arms)) if names else ():
        registered_by(config.ffn.modules, spec.modules)
    return [find_score(name, spec.modules.values(), name == spec.config.metric) for name in names]


def _model(spec: StudySpec, arm: ArmConfig) -> tuple[Config, Variants]:
    """Resized if the arm asks for that. One that cannot fit is refused before any text is read."""
    config, variants = arm.config, find_variants(arm.config, spec.modules)
    if variants.code and not set(variants.code.entries) <= set(variants.code.files):
        raise InputError(
            f"A study's workers cannot be sent {variants.title}. Put it in a file, and name that as ffn.module."
        )
    if arm.resize:
        baseline = spec.baseline_of(arm).config
        target = measure(baseline, 1, find_variants(baseline, spec.modules)).params["non_embedding"]
        config = resized(config, variants, target)
    try:
        if spec.config.launcher == "slurm":  # a login node's memory says nothing about the others
            measure(config, 1, variants)
        else:
            require_memory(config, variants)
    except VariantCrashed:  # its runs will fail and say why, and the other arms continue
        if arm.label == spec.config.baseline:
            raise
    return config, variants


def _gain_matters(run: RunSpec) -> bool:
    with suppress(VariantCrashed), alone():  # one that crashes here may still run on its device
        model = GPT(run.config, 1, run.variants.fresh())
        with model.variants.running():
            return depends_on_gain(model)
    return True


def asks_for_gpus(spec: StudySpec) -> bool:
    return bool(re.search("gpus|gres", str(spec.config.slurm)))


def _precision(spec: StudySpec, earlier: StudyRecord | None) -> str:
    """What precision=auto means for every run of the study, wherever it is resumed."""
    if earlier and earlier.precision:
        return earlier.precision
    if spec.config.launcher == "slurm":
        return "bf16" if asks_for_gpus(spec) and spec.baseline.config.device != "cpu" else "fp32"
    return native_precision(pick_device(spec.baseline.config.device))


def _filled_in(config: Config, precision: str, folder: Path) -> Config:
    precision = precision if config.precision == "auto" else config.precision
    return changed(config, {"precision": precision, "wandb.group": config.wandb.group or folder.resolve().name})


def _text_key(config: Config) -> str:
    """The same for configs that name the same text and tokenizer."""
    return digest(asdict(config.data), asdict(config.tokenizer), config.init_from)


def _require_stored_tokens(store: Store, runs: Runs) -> None:
    """Refuses to train a whole study again, when its stored runs were asked for."""
    folders = (RunFolder(store.folder / run.run_dir) for run in (store.earlier.runs if store.earlier else []))
    stored = {
        (result.data["fingerprint"], result.data["eval_fingerprint"]) for one in folders if (result := one.result)
    }
    if stored and stored.isdisjoint((run.inputs.data, run.eval_fingerprint) for run in runs.values()):
        raise InputError(
            f"The runs in {store.folder} were trained or evaluated on other tokens, so they cannot be reused. Leave "
            "reuse=any_code out to start afresh. To start a run from the weights of one, give its folder as init_from."
        )


def _require_same_evaluation(spec: StudySpec, runs: Runs) -> None:
    for arm, run in runs.items():
        base = runs[baseline := spec.baseline_of(arm)]
        if (run.inputs.tokenizer, run.eval_fingerprint) != (base.inputs.tokenizer, base.eval_fingerprint):
            raise InputError(
                f"The arms '{baseline.name}' and '{arm.name}' would be evaluated on different tokens, so their losses "
                "cannot be compared. Give them the same held-out data, tokenizer and train.eval_tokens, or vary "
                "those with study.across."
            )


def _with_steps(spec: StudySpec, runs: Runs, steps_of: Callable[[ArmConfig], int], rule: str, notes: list[str]) -> Runs:
    """An arm's own train.steps is more specific than the rule, and stays."""
    runs = dict(runs)
    for arm, run in runs.items():
        if arm.sets("train.steps") and (spec.config.ladder or arm.label != spec.config.baseline):
            notes.append(f"{arm.label} keeps its own train.steps, so {rule} does not apply to it.")
        elif run.sizes:
            runs[arm] = run.changed({"train.steps": steps_of(arm)})
    return runs


def _timings(
    spec: StudySpec, runs: Runs, earlier: StudyRecord | None, store: Store, threads: int
) -> dict[ArmConfig, Timing]:
    """Arms are timed once, since other steps would be other runs."""
    timings = {}
    for arm, run in runs.items():
        base, key = spec.baseline_of(arm), _timing_key(spec, runs, arm)
        if arm is base or not run.sizes:
            continue
        if record := next((record for record in (spec.stored, earlier) if record and key in record.timed_steps), None):
            timings[arm] = Timing(record.timed_steps[key], record.timing_errors.get(arm.name, 0.0))
        elif spec.shared.reuse == "any_code" and (timing := _timing_of_stored_run(arm, run, store)):
            timings[arm] = timing
        elif spec.config.launcher == "slurm":
            raise InputError("study.equal_time cannot time arms on a login node. Run the study on a compute node.")
        else:
            timings[arm] = equal_time_steps(run, runs[base], (arm.name, base.name), threads)
    return timings


def _timing_key(spec: StudySpec, runs: Runs, arm: ArmConfig) -> str:
    """The precision is as it was given, so that the steps hold on another machine."""
    pair = arm, spec.baseline_of(arm)
    return digest(
        [
            (run_key(changed(runs[one].config, {"precision": one.config.precision}), ""), runs[one].code_hash)
            for one in pair
        ]
    )


def _timing_of_stored_run(arm: ArmConfig, run: RunSpec, store: Store) -> Timing | None:
    """The steps that the arm was given when other code was timed."""
    record = store.earlier
    if not record or not record.timed_steps:
        return None
    for stored in record.runs:
        folder = RunFolder(store.folder / stored.run_dir)
        if (stored.variant, stored.tuned) == (arm.name, arm.tuned) and stored.stage != "halve" and folder.is_claimed:
            steps = folder.config.train.steps
            if not run.changed({"train.steps": steps, "optim.lr": stored.lr, "seed": stored.seed}).differences(folder):
                return Timing(steps, record.timing_errors.get(arm.name, 0.0))
    return None


def _timing_errors(timings: dict[ArmConfig, Timing]) -> dict[str, float]:
    """Returns the largest error of each name's timings."""
    by_error = sorted(timings, key=lambda arm: timings[arm].error)
    return {arm.name: timings[arm].error for arm in by_error if not arm.sets("train.steps")}


def share_machine(device_name: str, largest_model: int, workers: int | None) -> Share:
    """`largest_model` is in parameters, and `workers` is the user's choice."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    device = pick_device(device_name)
    gpus = torch.cuda.device_count() if device.type == "cuda" and ":" not in device_name else 0
    given = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    threads = int(given) if given.isdecimal() else 0
    if device.type == "cpu":
        by_memory = psutil.virtual_memory().total // (2**30 + 64 * largest_model)
        room = min(cores // max(threads, 1), psutil.cpu_count(logical=False) or cores, by_memory)
    elif device.type == "cuda" and largest_model < SMALL_MODEL:
        room = max(gpus, 1) * RUNS_PER_GPU
    else:
        room = max(gpus, 1)
    workers = workers or max(room, 1)
    return Share(workers, threads or max(cores // workers, 1), gpus, preload=PRELOAD)
