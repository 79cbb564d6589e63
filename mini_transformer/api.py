"""A whole study, from overrides to its report."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from mini_transformer.config.compose import parse
from mini_transformer.console import console, say
from mini_transformer.errors import InputError
from mini_transformer.report.load import Comparison
from mini_transformer.report.write import write_report
from mini_transformer.study.cluster import executor_options, submission_script
from mini_transformer.study.commands import plan_commands, show_commands
from mini_transformer.study.conduct import conduct
from mini_transformer.study.ledger import Ledger
from mini_transformer.study.plan import Plan
from mini_transformer.study.sizes import Size
from mini_transformer.study.spec import StudySpec, load_study_spec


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
    spec_at = partial(load_study_spec, parse(overrides), config_dir)
    spec = spec_at()
    if spec.config.launcher != "local":
        executor_options(spec.config)  # so that a typo is refused before any text is read
    plan, show = _plan(spec, spec_at)
    ledger = Ledger(plan)
    plan.design = ledger.correct(plan.design)
    show(plan)
    if spec.config.dry_run:
        if spec.config.launcher == "slurm":
            say("The first job array would be submitted with this script:\n")
            console.print(submission_script(plan.study, plan.folder, len(plan.design.follow({}).next_runs)))
        return Conducted(None)
    failures = conduct(plan, ledger)
    study = write_report([plan.folder], page=spec.config.report, redraw=False)
    if study.is_ours and not failures and not study.absent:
        from mini_transformer.study.budget import show_next_step

        show_next_step(plan, {arm.name: arm.tokens / arm.speed for arm in study.arms})
    return Conducted(study, failures)


def _plan(spec: StudySpec, spec_at: Callable[[Size], StudySpec]) -> tuple[Plan, Callable[[Plan], None]]:
    """Returns the plan, and the function that shows it."""
    if spec.has_commands:
        return plan_commands(spec), show_commands
    from mini_transformer.study.budget import plan_within_budget  # these import torch
    from mini_transformer.study.plan_training import plan_training
    from mini_transformer.study.preview import show_plan

    return plan_within_budget(spec, spec_at) if spec.config.budget else plan_training(spec), show_plan
