"""The studies beside this one. Ideas that are tried one after another against one baseline share its luck."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mini_transformer.errors import InputError
from mini_transformer.storage.folder import RunFolder
from mini_transformer.storage.records import StudyRecord
from mini_transformer.study.base import BasePlan
from mini_transformer.study.history import has_ended


def account_for_neighbours(plan: BasePlan) -> None:
    """Gives the design fresh seeds to replicate on, or else notes how many challengers came before."""
    if plan.study.replicate:
        plan.design = replace(plan.design, replicate_from=_first_fresh_seed(plan))
    elif count := _earlier_challengers(plan):
        came = "1 earlier challenger was" if count == 1 else f"{count} earlier challengers were"
        plan.notes.append(
            f"{came} compared with the same baseline runs, and the 5% does not cover them all. "
            "To test a winner on fresh seeds, set study.replicate=true."
        )


def _records(folder: Path) -> Iterator[tuple[Path, StudyRecord]]:
    """Of this study as it was, of those in the folders beside it, and of all that they have replaced."""
    for home in (path.parent for path in sorted(folder.absolute().parent.glob("*/study.json"))):
        for place in [*sorted(home.glob("earlier/*")), home]:
            with suppress(InputError, OSError):
                if record := StudyRecord.read(place):
                    yield place, record


def _first_fresh_seed(plan: BasePlan) -> int:
    after_own = plan.design.confirming_seeds.stop
    earlier = StudyRecord.read(plan.folder)
    if earlier and (earlier.replicate_from or 0) >= after_own and _is_the_same_study(plan, earlier):
        return earlier.replicate_from or after_own
    if plan.spec.stored.replicate_from >= after_own and plan.spec.stored.arms == [arm.name for arm in plan.design.arms]:
        return plan.spec.stored.replicate_from
    fresh = after_own
    for _, record in _records(plan.folder):
        reserved = (record.replicate_from or 0) + record.schedule[-1]  # it may still be running
        fresh = max(fresh, reserved, *(run.seed + 1 for run in record.runs))
    return fresh


def _is_the_same_study(plan: BasePlan, earlier: StudyRecord) -> bool:
    ended = {run.variant: run for run in earlier.runs if has_ended(run, plan.folder)}
    same_arms = set(earlier.arms) == {arm.name for arm in plan.design.arms}
    return same_arms and all(plan.arm_that_makes(run, plan.folder) for run in ended.values())


def _earlier_challengers(plan: BasePlan) -> int:
    baselines, challengers = {arm.baseline for arm in plan.design.arms}, set()
    for place, record in _records(plan.folder):
        confirming = [run for run in record.runs if run.stage == "confirm" and run.seed in plan.design.confirming_seeds]
        with suppress(InputError):
            firsts = {run.variant: run for run in reversed(confirming) if has_ended(run, place)}
            theirs = [run for name, run in firsts.items() if record.place(name).label == record.baseline]
            if not any(plan.arm_that_makes(run, place, under_any_name=True) in baselines for run in theirs):
                continue
            for run in firsts.values():
                result = RunFolder(place / run.run_dir).result
                if result and run not in theirs and not plan.arm_that_makes(run, place, under_any_name=True):
                    challengers.add((Path(run.run_dir).name, result.val_loss))
    return len(challengers)
