"""A whole study, from overrides to its report."""

from collections.abc import Sequence
from typing import NamedTuple

from mini_transformer.config.compose import parse
from mini_transformer.errors import InputError
from mini_transformer.report.load import Comparison
from mini_transformer.report.write import write_report
from mini_transformer.study.commands import plan_commands, show_commands
from mini_transformer.study.conduct import conduct
from mini_transformer.study.ledger import Ledger
from mini_transformer.study.spec import load_study_spec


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
    spec = load_study_spec(parse(overrides), config_dir)
    make_plan, show = plan_commands, show_commands
    if not spec.has_commands:
        from mini_transformer.study.plan_training import plan_training  # these import torch
        from mini_transformer.study.preview import show_plan

        make_plan, show = plan_training, show_plan
    plan = make_plan(spec)
    ledger = Ledger(plan)
    plan.design = ledger.correct(plan.design)
    show(plan)
    if spec.config.dry_run:
        return Conducted(None)
    failures = conduct(plan, ledger)
    return Conducted(write_report([plan.folder], page=spec.config.report), failures)
