"""Writes a report's files, and says the answer."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path

import jinja2
import matplotlib
from matplotlib.figure import Figure

from mini_transformer.analysis.comparison import load_runs, load_study
from mini_transformer.console import say, show_table, warn
from mini_transformer.report import figures, prose, tables
from mini_transformer.storage.files import write_atomic, writing


def write_report(folders: Sequence[Path], out: Path | None = None, baseline: str | None = None) -> None:
    is_study = len(folders) == 1 and (folders[0] / "study.json").exists()
    study = load_study(folders[0], baseline) if is_study else load_runs(folders, baseline)
    out = out or (folders[0] if is_study else Path("report"))
    with writing(out):
        (out / "figures").mkdir(parents=True, exist_ok=True)
    table = tables.main_table(study)
    write_atomic(out / "runs.csv", tables.to_csv(study.runs))
    write_atomic(out / "results.csv", tables.to_csv(study.results))
    write_atomic(out / "table.md", tables.to_markdown(table, study.cautions))
    write_atomic(out / "table.tex", tables.to_latex(table, study.cautions))

    drawn, images = figures.draw_all(study), {}
    for name in figures.CAPTIONS:
        if name in drawn:
            write_atomic(out / "figures" / f"{name}.pdf", _render(drawn[name], "pdf"))
            drawn[name].set_layout_engine("none")  # it is laid out now
            images[name] = base64.b64encode(_render(drawn[name], "svg")).decode()
        else:
            (out / "figures" / f"{name}.pdf").unlink(missing_ok=True)
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    page = templates.get_template("page.html").render(
        study=study,
        prose=prose,
        tables=tables,
        images=images,
        captions=figures.CAPTIONS,
        colours={arm.name: figures.look(arm)["color"] for arm in study.arms},
    )
    write_atomic(out / "report.html", page)

    show_table(*table)
    say("\n".join(prose.findings(study) or [prose.headline(study)]))
    for caution in study.cautions:
        warn(caution)
    say(f"Report: {out / 'report.html'}")


def _render(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    with matplotlib.rc_context(figures.STYLE):
        figure.savefig(buffer, format=kind)
    return buffer.getvalue()
