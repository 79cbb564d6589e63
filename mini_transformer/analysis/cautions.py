"""All that a reader should know before trusting a comparison."""

from collections.abc import Callable, Iterator

from mini_transformer.analysis.comparison import Comparison, Outcome, Summary
from mini_transformer.storage.records import Result

SIZE_TOLERANCE = 0.01


def cautions(study: Comparison) -> list[str]:
    found = [
        f"{arm.name} gets no verdict. {arm.refusal}"
        if arm.refusal
        else f"{arm.name} has no run that ended, or its baseline has none, and is left out."
        for arm in study.absent
    ]
    for change in study.record.changed_late:
        found.append(f"After results had been seen, {change} by hand. A false verdict is then likelier than 5%.")
    for arm in study.arms:
        found += _about_runs(study, arm)
        found += _about_size(arm.summary, study.baselines[arm.cell].summary)
        found += [f"{arm.label}: {note}" for note in arm.treatment.notes]
    for cell in study.baselines:
        found += _about_conditions([trial.result for arm in study.in_cell(cell) for trial in arm.trials if trial.ended])
    if untuned := [arm.name for arm in study.untuned]:
        found.append(f"The learning rate was not tuned for {', '.join(untuned)}. One LR can suit some arms better.")
    if carried := study.record.carried_lr:
        found.append(
            f"Only the lowest rungs were tuned. Under muP, {', '.join(carried)} took the LR of the rung below."
        )
    if study.split == "val":
        found.append("There is no test split, so the table gives validation loss.")
    return list(dict.fromkeys(found))


def _about_runs(study: Comparison, arm: Outcome) -> Iterator[str]:
    row = arm.summary
    total = row.n + row.diverged
    if row.diverged:
        yield f"{arm.name}: {row.diverged} of {total} diverged. Its figures cover the rest only."
    if (planned := max(study.record.seeds, sum(trial.stage == "confirm" for trial in arm.trials))) > total:
        yield f"{arm.name}: {planned - total} of {planned} runs failed or have not ended."
    if row.lr_at_edge:
        yield f"{arm.name}: its best LR, {row.lr:g}, is at the edge of those tried."
    if study.record.ladder and (passes := row.tokens / arm.example.result.data["train_tokens"]) > 1:
        yield f"{arm.cell} made {passes:.2f} passes over its text, which flattens the ladder."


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
