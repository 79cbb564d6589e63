"""A stored study whose LRs were chosen by an earlier kind of search goes on with those LRs."""

from collections import defaultdict
from dataclasses import replace

from mini_transformer.analysis.design import DesignArm
from mini_transformer.analysis.search import Choice, Search
from mini_transformer.errors import InputError
from mini_transformer.storage.records import StudyRecord
from mini_transformer.study.ledger import has_ended
from mini_transformer.study.plan import Plan

EARLIER_EXTEND = 2  # what those searches meant by a study.extend that was not given


def keep_stored_lrs(plan: Plan) -> None:
    """A study that has changed, or that had not yet chosen its LRs, is tuned as a new one is."""
    searches = [entry.record.tuning for entry in plan.ledger.entries if entry.home == plan.folder.absolute()]
    if plan.study.tuning == "grid" and "grid" not in searches:
        raise InputError(
            "study.tuning=grid gives false verdicts, and serves only to resume a study that used it. "
            "Remove it, or add study.tuning=fit."
        )
    earlier = plan.ledger.earlier
    if not earlier or earlier.tuning == plan.tuning or plan.study.tuning not in (None, earlier.tuning):
        return
    todays_extend = plan.extend
    if plan.study.extend is None:
        plan.extend = EARLIER_EXTEND
    if _is_unchanged(plan, earlier):
        plan.design = replace(plan.design, arms=[_settled(arm, earlier) for arm in plan.design.arms])
        plan.tuning = earlier.tuning
    else:
        plan.extend = todays_extend


def _is_unchanged(plan: Plan, earlier: StudyRecord) -> bool:
    new, confirmed = plan.record(), {run.variant for run in earlier.runs if run.stage == "confirm"}
    if (set(new.arms), new.metric) != (confirmed, earlier.metric) or earlier.lr_search not in ({}, new.lr_search):
        return False
    return all(plan.find_arm(run, plan.folder) for run in earlier.runs if has_ended(run, plan.folder))


def _settled(arm: DesignArm, earlier: StudyRecord) -> DesignArm:
    runs = [run for run in earlier.runs if run.variant == arm.name]
    chosen, tried = next(run for run in runs if run.stage == "confirm"), defaultdict(list)
    for run in runs:
        if run.stage == "tune":
            tried[run.tuned].append(run.lr)
    return replace(arm, search=Search(tried, settled=Choice(chosen.lr, chosen.tuned))) if tried else arm
