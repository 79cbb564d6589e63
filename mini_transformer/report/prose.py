"""The report's sentences: the answer, and a methods paragraph made from the configs."""

from pathlib import Path

from mini_transformer.analysis.comparison import Comparison
from mini_transformer.analysis.stats import ALPHA, MOST_SEEDS
from mini_transformer.storage.identity import decisive


def headline(study: Comparison) -> str:
    base = study.baseline.name
    by_verdict = {
        verdict: [row["variant"] for row in study.results if row["verdict"] == verdict]
        for verdict in ("better", "worse", "inconclusive")
    }
    phrases = {"better": "Better than", "worse": "Worse than", "inconclusive": "Not shown to differ from"}
    parts = [f"{phrases[verdict]} {base}: {', '.join(names)}." for verdict, names in by_verdict.items() if names]
    return " ".join(parts) or f"No verdict: that takes an arm beside {base}, and two seeds on which both finished."


def findings(study: Comparison) -> list[str]:
    """A sentence or two for each arm but the baseline, best first."""
    sentences = []
    for row in sorted(study.results, key=lambda row: (row["diff"] is None, row["diff"])):
        name, diff, verdict = row["variant"], row["diff"], row["verdict"]
        if verdict == "baseline":
            continue
        if diff is None:
            sentences.append(f"{name} has no verdict: on no seed did both it and the baseline finish.")
            continue
        change = f"its {study.loss_name} is {abs(diff):.4f} {'lower' if diff < 0 else 'higher'}"
        if verdict == "no verdict":
            sentences.append(f"{name} has no verdict: {change}, but on one seed only.")
            continue
        text = f"{name} is {verdict}: {change} (95% interval {row['ci_low']:+.4f} to {row['ci_high']:+.4f})."
        if row["detectable"] is None:
            text = f"{name} is {verdict}: the difference is {diff:+.4f} on every seed."
        elif verdict == "inconclusive" and row["p_holm"] < ALPHA:
            text += " That leaves out seeds on which the arm that is ahead diverged."
        elif verdict == "inconclusive":
            if row["ci_low"] * row["ci_high"] > 0:
                text += f" That does not survive the correction for {len(study.arms) - 1} comparisons."
            seeds = f"about {row['seeds_needed']}" if row["seeds_needed"] else f"over {MOST_SEEDS:,}"
            text += f" This study could have found a gap of {row['detectable']:.4f}."
            text += f" One of the size seen would take {seeds} seeds."
        sentences.append(text)
    return sentences


def methods(study: Comparison) -> str:
    base = study.baseline
    config, result = base.config, base.example.result
    model, arch, optim, data, train = config.model, config.arch, config.optim, config.data, config.train
    source = Path(data.path).name if data.path else data.hub or "the Python standard library"
    features = [
        {"rmsnorm": "RMSNorm", "layernorm": "LayerNorm"}[arch.norm],
        f"{arch.position} positions",
        *["QK-norm"] * arch.qk_norm,
        f"{'tied' if arch.tie_embeddings else 'untied'} embeddings",
        "biases" if arch.bias else "no biases",
    ]
    warmup = f"{optim.warmup:.0%} of steps" if optim.warmup < 1 else f"{optim.warmup:g} steps"
    optimiser = {"muon": "Muon", "adamw": "AdamW"}[optim.name]
    clipping = f"clipping at {optim.clip:g}" if optim.clip else "no clipping"
    sentences = [
        f"The baseline, {base.name}, is a decoder-only transformer with {model.n_layers} layers, "
        f"width {model.d_model}, {model.n_heads} heads and context {model.context} ({', '.join(features)}), and "
        f"{result['params']['non_embedding']:,} non-embedding parameters.",
        f"It was trained on {source} ({config.tokenizer.kind} tokenizer, vocabulary {result['data']['vocab_size']:,}) "
        f"for {train.steps:,} steps of {config.tokens_per_step:,} tokens, with "
        f"{optimiser} ({optim.schedule} schedule, warm-up of {warmup}, weight decay {optim.weight_decay:g}, "
        f"{clipping}), in "
        f"{result['precision']} on {result['hardware']['name']}.",
    ]
    if config.ffn.match != "none":
        sentences.append(
            "Unless set outright, each FFN's width was matched to a plain FFN of its ratio on "
            f"{'parameters' if config.ffn.match == 'params' else 'forward FLOPs'}."
        )
    ours = decisive(config)
    for arm in study.arms:
        changed = {key: value for key, value in decisive(arm.config).items() if value != ours[key]}
        changed = {key: value for key, value in changed.items() if key not in ("seed", "optim.lr")}
        if changed and changed != {"ffn.name": arm.name}:
            sentences.append(f"{arm.name} differs by {', '.join(f'{key}={value}' for key, value in changed.items())}.")
    if untuned := study.untuned:
        fixed = ", ".join(f"{arm.name} ({arm.config.optim.lr:g})" for arm in untuned)
        sentences.append(f"The learning rate was fixed, not tuned, for {fixed}.")
    if lrs := study.lrs_tried:
        whose = "Each other arm's" if untuned else "Each arm's"
        sentences.append(
            f"{whose} learning rate was chosen on validation loss, with one seed, by the same search "
            f"({lrs[0]:g} to {lrs[-1]:g} were tried), and the arms were then trained on fresh seeds."
        )
    seeds = sorted({trial.seed for arm in study.arms for trial in arm.stage("confirm")})
    sentences.append(
        f"For each of the {len(seeds)} seeds, arms of the same shape shared their batches and their initial weights "
        f"outside the FFN. Differences in {study.loss_name} (nats per token, on "
        f"{result['data']['eval_tokens'][study.split]:,} fixed tokens) are paired by seed, with uncorrected "
        f"95% t intervals; verdicts are two-sided t-tests at {ALPHA}, with Holm's correction over the "
        f"{len(study.arms) - 1} comparisons. Software: mini-transformer {result['versions']['mini_transformer']} "
        f"and PyTorch {result['versions']['torch']}."
    )
    return " ".join(sentences)
