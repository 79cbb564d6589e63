"""A whole study, from overrides to its report."""

from collections.abc import Sequence
from typing import NamedTuple

from mini_transformer.analysis.comparison import Comparison
from mini_transformer.compat.earlier_search import keep_stored_lrs
from mini_transformer.config.compose import parse
from mini_transformer.errors import InputError
from mini_transformer.report.write import write_report
from mini_transformer.storage.code import Code
from mini_transformer.study.base import BasePlan
from mini_transformer.study.command_plan import CommandPlan
from mini_transformer.study.conduct import conduct
from mini_transformer.study.neighbours import account_for_neighbours
from mini_transformer.study.spec import Spec, load_spec


class Conducted(NamedTuple):
    study: Comparison | None  # None after a dry run
    failures: int = 0

    def require_no_failures(self) -> None:
        if self.failures:
            raise InputError(f"Runs that failed: {self.failures}. Mend the cause shown above, and repeat the command.")


def run_study(overrides: Sequence[str] = (), config_dir: str | None = None) -> Comparison | None:
    """Runs or resumes the study that `overrides` give, as typed on the command line, and writes its report.

    Returns what `load_study` does, or None after a dry run.
    """
    conducted = conduct_study(overrides, config_dir)
    conducted.require_no_failures()
    return conducted.study


def conduct_study(overrides: Sequence[str], config_dir: str | None) -> Conducted:
    spec = load_spec(parse(overrides), config_dir)
    plan, codes = _plan_commands(spec) if spec.commands else _plan_training(spec)
    if spec.config.dry_run:
        return Conducted(None)
    failures = conduct(plan, codes)
    return Conducted(write_report([plan.folder], page=spec.config.report), failures)


def _plan_commands(spec: Spec) -> tuple[BasePlan, list[Code]]:
    plan = CommandPlan(spec)
    keep_stored_lrs(plan)
    account_for_neighbours(plan)
    plan.show()
    return plan, []


def _plan_training(spec: Spec) -> tuple[BasePlan, list[Code]]:
    from mini_transformer.study.plan import Plan  # these import torch
    from mini_transformer.study.preview import show_estimate, show_plan

    plan = Plan(spec)
    keep_stored_lrs(plan)
    account_for_neighbours(plan)
    show_plan(plan)
    if spec.config.dry_run:
        show_estimate(plan)
    return plan, plan.codes
