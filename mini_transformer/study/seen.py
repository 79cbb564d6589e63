"""What this study and those beside it have already shown on its seeds. Luck that has been seen must not count twice."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from mini_transformer.analysis.design import DesignArm
from mini_transformer.errors import InputError
from mini_transformer.storage.records import StudyRecord
from mini_transformer.study.ledger import Entry, has_ended
from mini_transformer.study.plan import Plan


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


def account_for_what_was_seen(plan: Plan) -> None:
    """Counts each arm's earlier looks, and decides whether a win must repeat on fresh seeds, and on which."""
    studies = [_set_against(entry, plan) for entry in plan.ledger.entries]
    arms = [
        replace(arm, further_looks=_further_looks(arm, plan, studies), replicated_on=_replicated_on(arm, studies))
        for arm in plan.design.arms
    ]
    plan.design = replace(plan.design, arms=arms)
    plan.design = replace(plan.design, replicate_from=_replicate_from(plan, studies))


def changed_late(plan: Plan) -> list[str]:
    """The error rate holds for a design that was fixed before any of its runs had been seen, in whichever study."""
    changes, metric, margin = [], plan.metric, plan.design.margin
    for entry in plan.ledger.entries:
        # It takes two arms to have seen a gap, so a baseline that meets a new challenger does not count.
        if entry.home not in plan.ledger.family or sum(map(bool, _set_against(entry, plan).ours.values())) < 2:
            continue
        seen = entry.record
        changes += seen.changed_late
        if metric.name != seen.metric.name:
            changes.append(f"the metric was changed from {seen.metric.name} to {metric.name}")
        elif metric != seen.metric:
            changes.append(f"{'higher' if metric.higher_is_better else 'lower'} results were declared better")
        elif (margin or 0) > (seen.margin or 0):
            changes.append(f"the margin was set to {margin:g}")
    return list(dict.fromkeys(changes))


def _set_against(entry: Entry, plan: Plan) -> Seen:
    ours: dict[str, str | None] = {}
    for run in entry.record.runs:
        if run.variant not in ours and run.stage == "confirm" and run.seed in plan.design.confirming_seeds:
            with suppress(InputError, OSError):  # a neighbour's run that is damaged
                if has_ended(run, entry.folder):
                    ours[run.variant] = plan.find_arm(run, entry.folder, under_any_name=True)
    return Seen(entry.folder, entry.record, ours)


def _further_looks(arm: DesignArm, plan: Plan, studies: list[Seen]) -> int:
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


def _replicate_from(plan: Plan, studies: list[Seen]) -> int | None:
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
