"""A whole study, from overrides to its report."""

from collections.abc import Sequence

from mini_transformer.analysis.comparison import Comparison
from mini_transformer.config.compose import parse
from mini_transformer.errors import InputError
from mini_transformer.study.spec import load_spec


def run_study(overrides: Sequence[str] = (), config_dir: str | None = None) -> "Comparison | None":
    """Runs or resumes the study that `overrides` give, as typed on the command line, and writes its report.

    Returns what `load_study` does, or None after a dry run.
    """
    spec = load_spec(parse(overrides), config_dir)
    from mini_transformer.report.write import write_report
    from mini_transformer.study.conduct import conduct
    from mini_transformer.study.plan import Plan
    from mini_transformer.study.preview import show_estimate, show_plan

    plan = Plan(spec)
    show_plan(plan)
    if spec.config.dry_run:
        show_estimate(plan)
        return None
    failures = conduct(plan)
    study = write_report([plan.folder])
    if failures:
        raise InputError(f"Runs that failed: {failures}. Mend the cause shown above, and repeat the command.")
    return study
