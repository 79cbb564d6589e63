"""The methods paragraph, made from what the runs stored."""

import shlex
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from mini_transformer.config.schema import DataConfig
from mini_transformer.report.arms import StoredArm
from mini_transformer.report.load import Comparison
from mini_transformer.stats.verdicts import ALPHA, EARLY_SHARE, family_size, share_left
from mini_transformer.storage.reuse import deciding_settings

NORMS = {"rmsnorm": "RMSNorm", "layernorm": "LayerNorm"}
OPTIMISERS = {
    "muon": "Muon for the blocks' matrices and AdamW for embeddings, head, gains and biases",
    "adamw": "AdamW for every parameter",
}
FAN_IN = "variance 1 / (2 x fan-in)"
INITS = {"fan_in": FAN_IN, "local": FAN_IN, "gpt2": "standard deviation 0.02"}
LOCAL_START = (
    "The embeddings and the first layer's queries and keys were then set so that head h started by attending to the "
    "token h positions before, and attention's output matrices were doubled. The architecture was not changed."
)


def methods(study: Comparison) -> str:
    runs = [*_baseline(study.baseline), *_arms(study), *_pairing(study)] if study.is_ours else _commands(study)
    if "any_code" in (study.record.reuse, *(trial.result.get("reuse") for trial in study.ended)):
        runs = [*runs, "Stored runs were accepted whatever code had made them (reuse=any_code)."]
    return " ".join([*runs, *_tuning(study), *([] if study.is_ranking else _statistics(study)), *_software(study)])


def _commands(study: Comparison) -> Iterator[str]:
    by_command = defaultdict(list)
    for name, words in study.record.commands.items():
        by_command[shlex.join(words)].append(name)
    for command, names in by_command.items():
        yield f"The runs of {', '.join(names)} were made by the command `{command}`."
    yield "Their sizes were not matched here."


def _pairing(study: Comparison) -> Iterator[str]:
    if study.record.timed_steps:
        yield "Each arm got the steps that take the baseline's time, as measured with the two taking turns."
    if study.record.timing_errors:
        yield "The intervals include the error of that timing."
    tokens = study.baseline.example.result.data["eval_tokens"]["val" if study.is_ranking else study.split]
    yield (
        "With one seed, arms of the same shape shared their batches and their initial weights outside the FFN. "
        f"The {study.loss_name} is in nats per token, on {tokens:,} fixed tokens."
    )


def _baseline(base: StoredArm) -> Iterator[str]:
    config, result = base.config, base.example.result
    model, arch, optim, data = config.model, config.arch, config.optim, config.data
    features = [f"{arch.norm_position}-norm {NORMS.get(arch.norm, arch.norm)}", f"{arch.position} positions"]
    if arch.attention != "standard":
        features.append(f"{arch.attention} attention")
    optional = {"QK-norm": arch.qk_norm, "parallel blocks": arch.parallel, "Macaron blocks": arch.macaron}
    features += [name for name, present in optional.items() if present]
    features += [f"{'tied' if arch.tie_embeddings else 'untied'} embeddings", "biases" if arch.bias else "no biases"]
    layers = "1 layer" if model.n_layers == 1 else f"{model.n_layers} layers"
    yield (
        f"The baseline, {base.name}, is a decoder-only transformer with {layers}, "
        f"width {model.d_model}, {model.n_heads} heads and context {model.context} ({', '.join(features)}), and "
        f"{result.params['non_embedding']:,} non-embedding parameters."
    )
    if arch.local_mixing:
        yield (
            "It uses local mixing, and so is not a plain GPT: a quarter of the channels of each FFN's input come from "
            "the position before, and a quarter from two before. The FFN itself is position-wise."
        )
    if config.init_from:
        yield f"It started from the final weights of the run {Path(config.init_from).name}."
    else:
        yield (
            f"The blocks' matrices were initialised from a normal distribution of {INITS[arch.init]}, those that "
            "write to the residual stream scaled by 1 / sqrt(2 x layers), and biases at zero."
        )
    if arch.init == "local" and not config.init_from:
        yield LOCAL_START
    if config.ffn.init == "own":
        yield "The FFN instead kept the initial values that its constructor gave it."
    if arch.base_width:
        yield f"Initial scales, learning rates and logits follow muP, from a base width of {arch.base_width}."
    optimiser = OPTIMISERS.get(optim.name, f"the optimiser {optim.name}")
    if optim.options:
        optimiser += f" at {', '.join(f'{key}={value}' for key, value in optim.options.items())}"
    warmup = f"{optim.warmup:.0%} of steps" if optim.warmup < 1 else f"{optim.warmup:g} steps"
    clipping = f"clipping at {optim.clip:g}" if optim.clip else "no clipping"
    yield (
        f"It was trained on {_source(data)} "
        f"({config.tokenizer.kind} tokenizer, vocabulary {result.data['vocab_size']:,}) "
        f"for {config.train.steps:,} steps of {config.tokens_per_step:,} tokens, with {optimiser} "
        f"({optim.schedule} schedule, warm-up of {warmup}, weight decay {optim.weight_decay:g}, {clipping}), "
        f"in {result.precision} on {result.hardware['name']}."
    )
    if config.ffn.match != "none":
        measure = "parameters" if config.ffn.match == "params" else "forward FLOPs"
        yield f"Unless set outright, each FFN's width was matched to a plain FFN of its ratio on {measure}."


def _source(data: DataConfig) -> str:
    return Path(data.path).name if data.path else data.hub or "the Python standard library"


def _changes(arm: StoredArm, base: StoredArm) -> str:
    ours, theirs = deciding_settings(arm.config), deciding_settings(base.config)
    if (
        arm.config.data != base.config.data
        and arm.example.result.data["fingerprint"] != base.example.result.data["fingerprint"]
    ):
        ours["data"] = _source(arm.config.data)
    told = {key: ours[key] for key in ("seed", "optim.lr", "ffn.gain")} | {"ffn.name": arm.label}
    changed = {key: value for key, value in ours.items() if value != theirs.get(key) and value != told.get(key)}
    return ", ".join(f"no {key}" if value is None else f"{key}={value}" for key, value in changed.items())


def _arms(study: Comparison) -> Iterator[str]:
    for base in study.baselines.values():
        if changes := _changes(base, study.baseline):
            yield f"The cell {base.cell} differs by {changes}."
    for label, arms in study.by_label.items():
        if changes := _changes(arms[0], study.baselines[arms[0].cell]):
            yield f"{label} differs by {changes}."
        base = study.baselines[arms[0].cell]
        more = arms[0].params["non_embedding"] - base.params["non_embedding"]
        if more and arms[0].parts_unlike(base):
            share = more / base.params["non_embedding"]
            yield f"It has {abs(more):,} {'more' if more > 0 else 'fewer'} non-embedding parameters ({share:+.2%})."
        if own := arms[0].treatment.own_init:
            yield f"In {label}, {', '.join(own)} then applied its own initialisation."
        if arms[0].treatment.only_matrices:
            yield f"In {label}, {arms[0].config.optim.name} got only the blocks' matrices, and AdamW the rest."
        if split := next((arm.treatment for arm in arms if arm.treatment.muon and arm.treatment.adamw), None):
            yield f"In the FFN of {label}, Muon got {split.muon}, and AdamW {split.adamw}."


def _tuning(study: Comparison) -> Iterator[str]:
    if untuned := study.untuned:
        fixed = ", ".join(arm.name_with_lr for arm in untuned)
        yield f"The learning rate was fixed, not tuned, for {fixed}."
    if carried := study.record.carried_lr:
        yield f"The learning rate of the rung below was carried over, not tuned, for {', '.join(carried)}."
    if len(lrs := study.lrs_tried) > 1:
        whose = "Each other arm's" if untuned or carried else "Each arm's"
        choice = "the vertex of a parabola fitted to the runs near the best"
        if study.record.tuning == "grid":
            choice = "the best of those tried"
        judged_on = (
            "validation loss"
            if study.is_ours and study.record.metric.for_tuning.is_loss
            else f"the {study.metric_name}"
        )
        yield (
            f"{whose} learning rate was chosen on {judged_on}, with one seed, by the same search "
            f"({lrs[0]:g} to {lrs[-1]:g} were tried), as {choice}. The arms were then trained on fresh seeds."
        )
    if tuned := [f"{arm.name} ({arm.row['tuned']})" for arm in study.arms if arm.row["tuned"]]:
        yield f"Options were chosen in that search too, for {', '.join(tuned)}."
    for arm in study.arms:
        if tried := dict.fromkeys(trial.tuned for trial in arm.stage("tune") if trial.tuned):
            yield f"For {arm.name}, the values tried were {', '.join(tried)}."
    if study.is_ours:
        yield from _gains(study)
    if lucky := [f"{trial.variant} at {trial.lr:g}" for trial in study.trials if trial.seeds_gave is not None]:
        yield (
            f"The seeds did not bear out a tuning run of {', '.join(lucky)}. Their mean took its place, the search was "
            "redone, and the seeds were trained afresh."
        )
    if study.record.half_lr:
        yield "In the check half_lr, each arm had half the learning rate of its main cell, with no further tuning."
    if any(arm.cell != study.main_cell and len(arm.lr_search) > 1 for arm in study.arms) and study.record.checks:
        yield "In a check, the search started from the learning rate that the arm had in the main cell."
    if trials := [f"{arm.name} {arm.row['tuning_runs']}" for arm in study.arms if arm.row["tuning_runs"]]:
        yield f"The numbers of tuning trials were: {', '.join(trials)}."
    if at_edge := [arm.name for arm in study.arms if arm.lr_at_edge]:
        yield f"The best learning rate was at the edge of the search for {', '.join(at_edge)}."


def _gains(study: Comparison) -> Iterator[str]:
    if others := [f"{arm.name} {arm.config.ffn.gain:g}" for arm in study.arms if arm.config.ffn.gain != 1]:
        yield f"A block computes ffn(g x) / g. The gain g was 1, except for {', '.join(others)}."
    if searched := [arm for arm in study.arms if arm.gain_search.losses]:
        tried = [gain for arm in searched for gain in arm.gain_search.losses]
        yield (
            f"The FFN's gain was tuned after the learning rate, with one seed, by the same search "
            f"({min(tried):g} to {max(tried):g} were tried), for {', '.join(arm.name for arm in searched)}."
        )


def _statistics(study: Comparison) -> Iterator[str]:
    record = study.record
    seeds = {trial.seed for arm in study.arms for trial in arm.stage("confirm")}
    yield (
        f"Differences in {study.metric_name} are paired by seed, on up to {len(seeds)} seeds, with 95% t intervals. "
        "An arm is better or worse if its interval excludes zero."
    )
    if record.metric.is_count:
        yield "The variance of a difference is taken to be no less than that of Poisson counts."
    if (family := family_size(len(study.by_label), record.all_pairs)) > 1:
        where = " in each cell" if len(study.baselines) > 1 else ""
        yield f"The intervals hold simultaneously over the {family} comparisons{where} (Sidak's correction)."
        if not record.metric.is_count:
            yield "Each uses a variance that is pooled with that of the other arms."
    if any(arm.difference.tuning_error for arm in study.arms):
        yield "The intervals include the uncertainty of how far tuning left each arm from its best loss."
    if record.margin:
        yield f"It is equivalent if its interval lies within {record.margin:g} of zero."
    if len(record.looks) > 1:
        yield (
            f"Verdicts were drawn after {', '.join(map(str, record.looks))} seeds, and an arm stopped at its first. "
            f"The looks before the last shared {EARLY_SHARE:.0%} of the error rate."
        )
    for count in sorted(set(record.further_looks.values())):
        names = ", ".join(name for name, looks in record.further_looks.items() if looks == count)
        level = share_left(count) * ALPHA
        yield f"Gaps had been seen on other numbers of seeds for {names}, so this further look is at {level:.2%}."
    if any(arm.difference.first for arm in study.arms):
        yield "An arm that won was run again, with its baseline, on fresh seeds, and that second estimate is reported."
    if secondary := [score.name for score in record.scores if score != record.metric]:
        yield f"The secondary scores ({', '.join(secondary)}) have intervals that leave tuning out, and no verdicts."
    if record.ladder:
        yield (
            "A multiplier is the training compute at which a power law, fitted to the baseline's losses, reaches the "
            "arm's loss, over the arm's own compute. Its interval carries the uncertainty of the gap and of that fit."
        )


def _software(study: Comparison) -> Iterator[str]:
    if study.is_ours:
        versions = study.baseline.example.result.versions
        yield f"Software: mini-transformer {versions['mini_transformer']} and PyTorch {versions['torch']}."
