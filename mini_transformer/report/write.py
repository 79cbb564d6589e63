"""Writes a report's files, and says the answer."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from mini_transformer.config.schema import digest
from mini_transformer.console import say
from mini_transformer.report import prose, tables
from mini_transformer.report.answer import show_answer
from mini_transformer.report.derived import learned_rows
from mini_transformer.report.load import Comparison, load_study
from mini_transformer.report.runs import load_runs
from mini_transformer.source import PACKAGE
from mini_transformer.stats.compare import MAX_ARMS
from mini_transformer.storage.files import file_hash
from mini_transformer.study.records import claim_report, intact_report, replace_report
from mini_transformer.study.store import STUDY_FILE


def write_report(
    folders: Sequence[Path],
    out: Path | None = None,
    baseline: str | None = None,
    page: bool = True,
    redraw: bool = True,
) -> Comparison:
    """Writes the report on these folders. Without `page` it writes only the tables.

    Drawing takes seconds, so without `redraw` a page that is up to date is kept.
    """
    is_study = len(folders) == 1 and (folders[0] / "study.json").exists()
    study = load_study(folders[0], baseline) if is_study else load_runs(folders, baseline)
    out = out or (folders[0] if is_study else Path("report"))
    if study.is_ours:
        for trial in study.ended:
            _ = trial.metrics  # which refuses a log that was cut short, whichever figures are drawn
    repeat = None
    if is_study and study.baseline.label != study.record.baseline:
        flags = [f"--baseline={study.baseline.label}", *([] if out == folders[0] else [f"--out={out}"])]
        repeat = shlex.join(["mini-transformer", "report", str(study.folder), *flags])
    elif is_study and (study.folder / STUDY_FILE).is_file():
        repeat = shlex.join(["mini-transformer", "study", f"study={study.folder / STUDY_FILE}"])
    files = _table_files(study)
    page = page and len(study.arms) <= MAX_ARMS  # which only a sweep can pass
    drawn_from = _inputs_of_page(study, files, repeat) if page else None
    if drawn_from and not redraw and (kept := intact_report(out, drawn_from)):
        files = kept
    elif page:
        from mini_transformer.report.figures import page_files  # matplotlib is slow to import

        files |= page_files(study, repeat)
    claim_report(out, "--out")
    if aside := replace_report(out, files, drawn_from):
        say(f"The last report was different, and is now in {aside}.")

    show_answer(study)
    say(f"Report: {out / 'report.html'}" if page else f"Results: {out / 'results.csv'}")
    return study


def _inputs_of_page(study: Comparison, tables: dict[str, bytes], repeat: str | None) -> str:
    code = sorted(map(file_hash, [*PACKAGE.rglob("[!.]*.py"), *PACKAGE.rglob("page.html")]))
    return digest([table.decode() for table in tables.values()], repr(study.record), study.cautions, repeat, code)


def _table_files(study: Comparison) -> dict[str, bytes]:
    rows = {"runs": study.runs, "results": study.results, "scores": study.scores}
    rows |= {"pairs": study.pairs, "checks": study.checks, "learned": learned_rows(study)}
    rows["ladder"] = study.ladder.rows if study.ladder else []
    texts = {f"{name}.csv": tables.to_csv(table) for name, table in rows.items() if table}
    notes = prose.table_notes(study)
    for name, table in tables.for_a_paper(study).items():
        texts |= {f"{name}.md": tables.to_markdown(table, notes), f"{name}.tex": tables.to_latex(table, notes)}
    return {name: text.encode() for name, text in texts.items()}
