"""How many runs a study has, and how many of them need training."""

import math

from mini_transformer.study.index import is_finished
from mini_transformer.study.plan import Plan

NOTHING_LEFT = "No run needs training."


def summary(plan: Plan) -> str:
    design = plan.design
    where = f"{plan.share.workers} at a time" if plan.study.launcher == "local" else "through submitit"
    least, most = sum(map(design.least_runs, design.arms)), sum(map(design.most_runs, design.arms))
    further = f" and up to {most - least} more for longer searches and undecided arms," if most > least else ""
    fresh = f" Winners are repeated from seed {design.replicate_from}." if design.replicate_from else ""
    left = NOTHING_LEFT if is_finished(plan) else _work_left(plan, least)
    return (
        f"Plan: {least} runs,{further} {where}. Baseline: {plan.study.baseline}. "
        f"Seeds: {', then '.join(map(str, design.looks))}.{fresh} Folder: {plan.folder}\n{left}"
    )


def _work_left(plan: Plan, least: int) -> str:
    results = plan.stored_results()
    if runs := plan.design.next_runs(results):
        left = max(least - len(results), len(runs))
        need = "1 run needs" if left == 1 else f"{left} runs need"
        return f"At least {need} training. Already trained: {len(results)}."
    if any(map(math.isnan, results.values())):
        return f"Already trained: {len(results)}. What more needs training depends on scores still to be measured."
    return NOTHING_LEFT
