"""All that a reader should know before trusting a comparison. A paper's table shows the first sentence of each."""

from collections.abc import Callable, Iterator
from typing import cast

from mini_transformer.analysis.judged import JudgedStudy
from mini_transformer.analysis.outcomes import JUDGED, Outcome, Trial
from mini_transformer.analysis.summary import Summary
from mini_transformer.storage.records import IGNORES_WIDTH, NOT_MATCHED, Result

SIZE_TOLERANCE = 0.01
NOT_OUR_RUNS = "Another trainer made these runs, so the arms' sizes were not matched or checked here."


def cautions(study: JudgedStudy) -> list[str]:
    found = [_why_absent(arm) for arm in study.absent]
    for change in study.record.changed_late:
        found.append(f"After results had been seen, {change} by hand, so a false verdict is likelier than 5%.")
    found += study.record.notes
    for arm in study.arms:
        found += _about_runs(study, arm)
    found += _about_our_runs(study) if study.is_ours else [NOT_OUR_RUNS]
    found += _about_tuning(study)
    return list(dict.fromkeys(found))


def _about_our_runs(study: JudgedStudy) -> Iterator[str]:
    for arm in study.arms:
        yield from _about_size(arm.summary, study.baselines[arm.cell].summary)
        yield from _about_local_mixing(arm, study.baselines[arm.cell])
        yield from _about_options(arm)
        yield from _about_speed(arm, study.baselines[arm.cell])
        yield from (f"{arm.label}: {note}" for note in arm.treatment.notes if not _is_about_width(note))
        if any(trial.result.get("mixes_positions") for trial in arm.trials):
            yield (
                f"{arm.label} reads other positions, so it is not position-wise. "
                "A gain may come from that alone, since it does part of attention's work."
            )
        for score in study.record.scores:
            if missing := sum(score not in trial.folder.scores for trial in arm.finished):
                yield f"{arm.name}: the score {score.name} failed on {missing} of {len(arm.finished)} runs."
    for cell in study.baselines:
        trials = [trial for arm in study.in_cell(cell) for trial in arm.trials if trial.ended]
        yield from _about_conditions([trial.result for trial in trials])
    if leaked := max(trial.result.data.get("leaked_documents", 0) for trial in study.ended):
        yield f"Held-out documents that also occur in the training split: {leaked:,}."
    if study.split == "val":
        yield "There is no test split, so the table gives validation loss."
    pairs = [(arm, study.baselines[arm.cell]) for arm in study.arms]
    compares_ffns = any(arm.config.ffn != base.config.ffn and not arm.parts_unlike(base) for arm, base in pairs)
    if compares_ffns and study.record.metric.is_loss and not any(arm.control_kind for arm in study.arms):
        yield "There is no control, so the runs may be too short for any FFN to matter. Add the arm linear to find out."
    if compares_ffns and all(arm.config.arch.local_mixing for arm in study.arms):
        yield "Local mixing can favour gated FFNs. Before you claim a gain for a plain GPT, confirm it without mixing."


def _is_about_width(note: str) -> bool:
    """A width that could not be matched is a reason for no verdict."""
    return IGNORES_WIDTH in note or NOT_MATCHED in note


def _why_absent(arm: Outcome) -> str:
    if arm.refusal:
        return f"{arm.name} gets no verdict: {arm.refusal}"
    return f"{arm.name} has no run that ended, or its baseline has none, and is left out.{_first_failure(arm.trials)}"


def _first_failure(trials: list[Trial]) -> str:
    for trial in trials:
        if failure := trial.folder.failure:
            lines = failure.splitlines()  # a traceback ends with its cause, and our messages begin with it
            return f" Seed {trial.seed}: {lines[-1] if failure.startswith('Traceback') else lines[0]}"
    return ""


def _about_tuning(study: JudgedStudy) -> Iterator[str]:
    if untuned := [arm.name_with_lr for arm in study.untuned]:
        yield (
            f"The learning rate was not tuned for {', '.join(untuned)}. "
            "A verdict holds only at that LR, which can suit some arms better than others."
        )
    if carried := study.record.carried_lr:
        yield f"Only the lowest rungs were tuned, and under muP {', '.join(carried)} took the LR of the rung below."
    for cell in study.baselines:
        arms = study.in_cell(cell)
        if len({len({trial.tuned for trial in arm.trials}) for arm in arms}) > 1:
            counts = ", ".join(f"{arm.name} {arm.summary.tuning_runs}" for arm in arms)
            yield f"The arms had different numbers of tuning trials ({counts}), which favours those with more."


def _about_runs(study: JudgedStudy, arm: Outcome) -> Iterator[str]:
    row, seeds = arm.summary, {trial.seed for trial in arm.trials if trial.stage == "confirm"}
    if row.diverged:
        yield f"{arm.name}: {row.diverged} of {len(seeds)} diverged, and its figures cover the rest only."
    if arm.failed:
        planned = sum(trial.stage in JUDGED for trial in arm.trials)
        yield (
            f"{arm.name}: {len(arm.failed)} of {planned} runs failed or have not ended, and they count against it."
            + _first_failure(arm.failed)
        )
    if len(seeds) < study.record.seeds:
        yield f"{arm.name} has runs for only {len(seeds)} of {study.record.seeds} seeds.{_first_failure(arm.trials)}"
    if study.record.ladder and (passes := row.tokens / arm.example.result.data["train_tokens"]) > 1:
        yield f"{arm.cell} made {passes:.2f} passes over its text, which flattens the ladder."


def _about_options(arm: Outcome) -> Iterator[str]:
    """A number from study.tune that ended at an edge, beyond which the search could not go."""
    for key, by_value in arm.option_search.items():
        values = sorted(cast(float, value) for value in by_value if type(value) in (int, float))
        for edge in values[:1] + values[1:][-1:]:
            if any(trial.tuned == arm.example.tuned for trial in by_value[edge]):
                listed = ", ".join(f"{value:g}" for value in values)
                yield f"The verdict on {arm.name} is about the values tried, {key}={listed}, and the best was {edge:g}."


def _about_local_mixing(arm: Outcome, base: Outcome) -> Iterator[str]:
    def has_it(arm: Outcome) -> bool:
        return arm.config.arch.local_mixing and arm.control_kind != "FFN"

    if has_it(arm) != has_it(base):
        lacking = base if has_it(arm) else arm
        yield (
            f"Of {base.label} and {arm.label}, {lacking.label} gets no local mixing, which reaches a model only "
            "through an FFN. Their gap is then not the FFN's doing alone."
        )


def _about_speed(arm: Outcome, base: Outcome) -> Iterator[str]:
    for key, how in ("cuda_graph", "as a CUDA graph"), ("compiled", "compiled"):
        ours, theirs = (bool(one.example.result.get(key)) for one in (arm, base))
        if ours != theirs:
            yield (
                f"Of {base.label} and {arm.label}, only {(arm if ours else base).label} ran {how}, "
                "so their speeds cannot be compared."
            )


def _about_size(row: Summary, base: Summary) -> Iterator[str]:
    changes = {
        "non-embedding parameters": row.params_non_embedding / base.params_non_embedding - 1,
        "total parameters": row.params / base.params - 1,
        "FLOPs": row.flops_per_token / base.flops_per_token - 1,
    }
    unequal = [f"{change:+.1%} {what}" for what, change in changes.items() if abs(change) > SIZE_TOLERANCE]
    if row.tokens != base.tokens:
        compute = row.tokens * row.flops_per_token / (base.tokens * base.flops_per_token) - 1
        unequal.append(f"{row.tokens / base.tokens - 1:+.1%} training tokens ({compute:+.1%} FLOPs in all)")
    if unequal:
        yield f"Against {base.variant}, {row.variant} has {', '.join(unequal)}."


def _about_conditions(results: list[Result]) -> Iterator[str]:
    conditions: dict[str, Callable[[Result], str]] = {
        "precision": lambda result: result.precision,
        "hardware": lambda result: "{name} ({device})".format(**result.hardware),
        "code": lambda result: "{mini_transformer} ({code}) with torch {torch}".format(**result.versions),
        "training data": lambda result: result.data["fingerprint"],
    }
    for what, read in conditions.items():
        if len(kinds := sorted(set(map(read, results)))) > 1:
            yield f"The runs differ in {what}: {', '.join(kinds)}."
