"""What this study and those beside it have already shown on its seeds. Luck that has been seen must not count twice."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from mini_transformer.analysis.design import DesignArm
from mini_transformer.errors import InputError
from mini_transformer.storage.records import StudyRecord
from mini_transformer.study.base import BasePlan
from mini_transformer.study.history import has_ended, records_in


@dataclass
class Seen:
    """A stored study, set against the one that is planned."""

    folder: Path
    record: StudyRecord
    ours: dict[str, str | None]  # for each of its arms that has results on our seeds, the same arm of ours, if any

    def challengers_of(self, baseline: str) -> list[str]:
        """Its arms that were set against the very runs of that baseline. Those in other cells were not."""
        place = self.record.place
        cells = {place(name).cell for name, ours in self.ours.items() if ours == baseline}
        return [name for name, ours in self.ours.items() if place(name).cell in cells and ours != baseline]

    def name_of(self, arm: DesignArm) -> str | None:
        """What it called this arm, if it showed the arm's gap."""
        return next((name for name in self.challengers_of(arm.baseline) if self.ours[name] == arm.name), None)


def account_for_neighbours(plan: BasePlan) -> None:
    """Counts each arm's earlier looks, and decides whether a win must repeat on fresh seeds, and on which."""
    studies = list(_studies_beside(plan))
    arms = [
        replace(arm, further_looks=_further_looks(arm, plan, studies), replicated_on=_replicated_on(arm, studies))
        for arm in plan.design.arms
    ]
    plan.design = replace(plan.design, arms=arms)
    plan.design = replace(plan.design, replicate_from=_replicate_from(plan, studies))


def _studies_beside(plan: BasePlan) -> Iterator[Seen]:
    """This study as it was, those in the folders beside it, and all that they have replaced."""
    for path in sorted(plan.folder.absolute().parent.glob("*/study.json")):
        with suppress(InputError, OSError):
            for folder, record in records_in(path.parent):
                runs = [
                    run for run in record.runs if run.stage == "confirm" and run.seed in plan.design.confirming_seeds
                ]
                firsts = {run.variant: run for run in reversed(runs) if has_ended(run, folder)}
                ours = {name: plan.arm_that_makes(run, folder, under_any_name=True) for name, run in firsts.items()}
                yield Seen(folder, record, ours)


def _further_looks(arm: DesignArm, plan: BasePlan, studies: list[Seen]) -> int:
    """Looks that were taken before keep their place in the order, so going back to them changes nothing."""
    places: dict[tuple[int, ...], int] = {}
    for seen in studies:
        if (name := seen.name_of(arm)) and seen.record.schedule[-1] > 1:  # one seed gives no verdict
            looks, place = tuple(seen.record.schedule), seen.record.further_looks.get(name, 0)
            places[looks] = min(place, places.get(looks, place))
    return places.get(tuple(plan.design.looks), len(places))


def _replicated_on(arm: DesignArm, studies: list[Seen]) -> list[int]:
    """The seeds of its first replication, which are the lowest."""
    tries = [
        sorted(run.seed for run in seen.record.runs if (run.variant, run.stage) == (name, "replicate"))
        for seen in studies
        if (name := seen.name_of(arm))
    ]
    return min(filter(None, tries), default=[])


def _replicate_from(plan: BasePlan, studies: list[Seen]) -> int | None:
    design, stored = plan.design, plan.spec.stored
    after_own, names = design.confirming_seeds.stop, [arm.name for arm in design.arms]
    must = plan.study.replicate or any(arm.replicated_on for arm in design.arms)
    for seen in studies:
        if seen.folder == plan.folder.absolute() and set(seen.record.arms) == set(names) and all(seen.ours.values()):
            if (seen.record.replicate_from or 0) >= after_own:  # the same study keeps what it had decided
                return seen.record.replicate_from
            if not must and not seen.record.replicate_from:  # and the challengers that came after it do not count
                return None
    if stored.replicate_from >= after_own and stored.arms == names:
        return stored.replicate_from
    baselines = {arm.baseline for arm in design.arms}
    others = [
        name for seen in studies for base in baselines for name in seen.challengers_of(base) if not seen.ours[name]
    ]
    if not (must or others):
        return None
    reserved = [(seen.record.replicate_from or 0) + seen.record.schedule[-1] for seen in studies]  # it may be running
    return max([after_own, *reserved, *(run.seed + 1 for seen in studies for run in seen.record.runs)])
