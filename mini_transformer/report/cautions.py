"""All that a reader should know before trusting a comparison."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import cast

from mini_transformer.errors import Note
from mini_transformer.report.arms import StoredArm, Trial
from mini_transformer.report.judged import JudgedStudy
from mini_transformer.storage.records import Result
from mini_transformer.study.records import JUDGED

SIZE_TOLERANCE = 0.01
ABOUT_VERDICTS = ("size", "untuned", "diverged", "no_test_split", "speed")  # a ranking shows these, or need not


def cautions(study: JudgedStudy) -> list[Note]:
    found = [_why_absent(arm, study) for arm in study.absent]
    found += [Note("setting", fact) for fact in study.record.notes]
    for arm in study.arms:
        found += _about_runs(study, arm)
    if study.is_ours:
        for arm in study.arms:
            found += _about_arm(study, arm, study.baselines[arm.cell])
        found += _about_conditions(study)
    else:
        fact = "Another trainer made these runs, so the arms' sizes were not matched or checked here."
        found.append(Note("another_trainer", fact))
    found += _about_tuning(study)
    return [note for note in dict.fromkeys(found) if not (study.is_ranking and note.code in ABOUT_VERDICTS)]


def _why_absent(arm: StoredArm, study: JudgedStudy) -> Note:
    if arm.refusal:
        return Note("refused", f"{arm.name} gets no verdict: a run of it was refused.", arm.refusal)
    if study.record.swept and any(trial.ended for trial in arm.trials):
        return Note("absent", f"{arm.name} is left out, since it was evaluated on other tokens than the baseline.")
    fact = f"{arm.name} has no run that ended, or its baseline has none, and is left out."
    return Note("absent", fact, _first_failure(arm.trials))


def _first_failure(trials: list[Trial]) -> str:
    failures = (
        f"Seed {trial.seed}: {failure.splitlines()[0]}" for trial in trials if (failure := trial.folder.failure)
    )
    return next(failures, "")


def _about_runs(study: JudgedStudy, arm: StoredArm) -> Iterator[Note]:
    seeds = {trial.seed for trial in arm.trials if trial.stage == "confirm"}
    if diverged := arm.row["diverged"]:
        yield Note("diverged", f"{arm.name}: {diverged} of {len(seeds)} diverged, and its figures cover the rest only.")
    if arm.failed:
        planned = sum(trial.stage in JUDGED for trial in arm.trials)
        fact = f"{arm.name}: {len(arm.failed)} of {planned} runs failed or have not ended, and they count against it."
        yield Note("failed", fact, _first_failure(arm.failed))
    if len(seeds) < study.record.seeds:
        fact = f"{arm.name} has runs for only {len(seeds)} of {study.record.seeds} seeds."
        yield Note("few_seeds", fact, _first_failure(arm.trials))
    if study.record.ladder and (passes := arm.tokens / arm.example.result.data["train_tokens"]) > 1:
        yield Note("repeated_text", f"{arm.cell} made {passes:.2f} passes over its text, which flattens the ladder.")


def _about_arm(study: JudgedStudy, arm: StoredArm, base: StoredArm) -> Iterator[Note]:
    yield from _about_size(arm, base)
    yield from _about_local_mixing(arm, base)
    yield from _about_options(arm)
    for key, how in ("cuda_graph", "as a CUDA graph"), ("compiled", "compiled"):
        if len(fast := [one.label for one in (arm, base) if one.example.result.get(key)]) == 1:
            fact = f"Of {base.label} and {arm.label}, only {fast[0]} ran {how}, so their speeds cannot be compared."
            yield Note("speed", fact)
    for note in arm.treatment.notes:
        if note.code not in ("ignores_width", "not_matched"):  # those are reasons for no verdict
            yield replace(note, fact=f"{arm.label}: {note.fact}")
    if any(trial.result.get("mixes_positions") for trial in arm.trials):
        advice = "A lead may come from that alone, since it does part of attention's work."
        yield Note("mixes_positions", f"{arm.label} reads other positions, so it is not position-wise.", advice)
    for score in study.record.scores:
        if missing := sum(score not in trial.folder.scores for trial in arm.finished):
            yield Note("score", f"{arm.name}: the score {score.name} failed on {missing} of {len(arm.finished)} runs.")


def _about_size(arm: StoredArm, base: StoredArm) -> Iterator[Note]:
    changes = {
        "non-embedding parameters": arm.params["non_embedding"] / base.params["non_embedding"] - 1,
        "total parameters": arm.params["total"] / base.params["total"] - 1,
        "FLOPs": arm.flops_per_token / base.flops_per_token - 1,
    }
    unequal = [f"{change:+.1%} {what}" for what, change in changes.items() if abs(change) > SIZE_TOLERANCE]
    if arm.tokens != base.tokens:
        compute = arm.tokens * arm.flops_per_token / (base.tokens * base.flops_per_token) - 1
        unequal.append(f"{arm.tokens / base.tokens - 1:+.1%} training tokens ({compute:+.1%} FLOPs in all)")
    if unequal:
        yield Note("size", f"Against {base.name}, {arm.name} has {', '.join(unequal)}.")


def _about_local_mixing(arm: StoredArm, base: StoredArm) -> Iterator[Note]:
    lacking = [one.label for one in (arm, base) if not one.config.arch.local_mixing or one.control_kind == "FFN"]
    if len(lacking) == 1:
        yield Note(
            "local_mixing",
            f"Of {base.label} and {arm.label}, {lacking[0]} gets no local mixing, which reaches a model only "
            "through an FFN.",
            "Their gap is then not the FFN's doing alone.",
        )


def _about_options(arm: StoredArm) -> Iterator[Note]:
    """Warns of a number from study.tune that ended at an edge, beyond which the search could not go."""
    for key, by_value in arm.option_search.items():
        values = sorted(cast(float, value) for value in by_value if type(value) in (int, float))
        for edge in values[:1] + values[1:][-1:]:
            if any(trial.tuned == arm.example.tuned for trial in by_value[edge]):
                tried = f"{key}={', '.join(f'{value:g}' for value in values)}"
                fact = f"The verdict on {arm.name} is about the values tried, {tried}, and the best was {edge:g}."
                yield Note("option_at_edge", fact)


def _about_conditions(study: JudgedStudy) -> Iterator[Note]:
    conditions: dict[str, Callable[[Result], str]] = {
        "precision": lambda result: result.precision,
        "hardware": lambda result: "{name} ({device})".format(**result.hardware),
        "code": lambda result: "{mini_transformer} ({code}) with torch {torch}".format(**result.versions),
        "training data": lambda result: result.data["fingerprint"],
    }
    for cell in study.baselines:
        results = [trial.result for arm in study.in_cell(cell) for trial in arm.trials if trial.ended]
        for what, read in conditions.items():
            if len(kinds := sorted(set(map(read, results)))) > 1:
                yield Note("conditions", f"The runs differ in {what}: {', '.join(kinds)}.")
    if leaked := max(trial.result.data.get("leaked_documents", 0) for trial in study.ended):
        yield Note("leak", f"Held-out documents that also occur in the training split: {leaked:,}.")
    if study.split == "val":
        yield Note("no_test_split", "There is no test split, so the table gives validation loss.")
    pairs = [(arm, study.baselines[arm.cell]) for arm in study.arms]
    compares_ffns = any(arm.config.ffn != base.config.ffn and not arm.parts_unlike(base) for arm, base in pairs)
    if compares_ffns and all(arm.config.arch.local_mixing for arm in study.arms):
        advice = "Before you claim a win for a plain GPT, confirm it without mixing."
        yield Note("local_mixing", "Local mixing can favour gated FFNs.", advice)


def _about_tuning(study: JudgedStudy) -> Iterator[Note]:
    if untuned := [arm.name_with_lr for arm in study.untuned]:
        advice = "A verdict holds only at that LR, which can suit some arms better than others."
        yield Note("untuned", f"The learning rate was not tuned for {', '.join(untuned)}.", advice)
    if carried := ", ".join(study.record.carried_lr):
        yield Note(
            "carried_lr", f"Only the lowest rungs were tuned, and under muP {carried} took the LR of the rung below."
        )
    for cell in study.baselines:
        arms = study.in_cell(cell)
        if len({len({trial.tuned for trial in arm.trials}) for arm in arms}) > 1:
            counts = ", ".join(f"{arm.name} {len(arm.stage('tune'))}" for arm in arms)
            fact = f"The arms had different numbers of tuning trials ({counts}), which favours those with more."
            yield Note("unequal_tuning", fact)
