"""Writes a report's files, and says the answer."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path

import jinja2
import matplotlib
from matplotlib.figure import Figure

from mini_transformer.analysis.comparison import Comparison, load_study
from mini_transformer.analysis.loose_runs import load_runs
from mini_transformer.console import say, show_table, warn
from mini_transformer.report import figures, prose, tables
from mini_transformer.report.canvas import STYLE, arm_style
from mini_transformer.storage.reports import claim_report, replace_report


def write_report(folders: Sequence[Path], out: Path | None = None, baseline: str | None = None) -> Comparison:
    is_study = len(folders) == 1 and (folders[0] / "study.json").exists()
    study = load_study(folders[0], baseline) if is_study else load_runs(folders, baseline)
    out = out or (folders[0] if is_study else Path("report"))
    for trial in study.ended:
        trial.validate_log()  # whichever figures are drawn
    files = _files(study)
    claim_report(out, "--out")
    if aside := replace_report(out, files):
        say(f"Files of the last report that you may have edited are kept in {aside}.")

    show_table(*tables.main_table(study))
    if study.ladder:
        show_table(*tables.ladder_table(study.ladder))
    findings = prose.ladder_findings(study.ladder) if study.ladder else prose.findings(study)
    say("\n".join([prose.headline(study), *prose.over_all_cells(study), *findings]))
    for caution in study.cautions:
        warn(caution)
    say(f"Report: {out / 'report.html'}")
    return study


def _files(study: Comparison) -> dict[str, bytes]:
    texts = {"runs.csv": tables.to_csv(study.runs), "results.csv": tables.to_csv(study.results)}
    papers = {"table": tables.main_table(study)}
    if study.ladder:
        texts["ladder.csv"], papers["ladder"] = tables.to_csv(study.ladder.rows), tables.ladder_table(study.ladder)
    notes = [prose.headline(study), *study.cautions] if study.unbeaten_controls else study.cautions
    for name, table in papers.items():
        texts |= {f"{name}.md": tables.to_markdown(table, notes), f"{name}.tex": tables.to_latex(table, notes)}

    files, images = {}, {}
    for name, figure in figures.draw_all(study).items():
        files[f"figures/{name}.pdf"] = _render(figure, "pdf")
        figure.set_layout_engine("none")  # it is laid out now
        images[name] = base64.b64encode(_render(figure, "svg")).decode()
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    texts["report.html"] = templates.get_template("page.html").render(
        study=study,
        prose=prose,
        tables=tables,
        images=images,
        captions=figures.CAPTIONS,
        colours={name: arm_style(arm)["color"] for arm in study.arms for name in (arm.name, arm.label)},
    )
    return files | {name: text.encode() for name, text in texts.items()}


def _render(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    with matplotlib.rc_context(STYLE):
        figure.savefig(buffer, format=kind)
    return buffer.getvalue()
