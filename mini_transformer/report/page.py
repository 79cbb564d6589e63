"""The report's page and its figures."""

import base64
import io
from pathlib import Path

import jinja2
import matplotlib
from matplotlib.figure import Figure

from mini_transformer.analysis.comparison import Comparison
from mini_transformer.report import figures, prose, tables
from mini_transformer.report.canvas import MOST_LINES, STYLE, arm_style
from mini_transformer.report.methods import methods


def page_files(study: Comparison, repeat: str | None) -> dict[str, bytes]:
    """`repeat` is the command that repeats the study."""
    files, images = {}, {}
    for name, figure in figures.draw_all(study).items():
        files[f"figures/{name}.pdf"] = _render(figure, "pdf")
        figure.set_layout_engine("none")  # it is laid out now
        files[f"figures/{name}.png"] = _render(figure, "png")
        images[name] = base64.b64encode(_render(figure, "svg")).decode()
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    page = templates.get_template("page.html").render(
        study=study,
        prose=prose,
        methods=methods,
        tables=tables,
        images=images,
        repeat=repeat,
        most_lines=MOST_LINES,
        captions=figures.CAPTIONS,
        colours={name: arm_style(arm)["color"] for arm in study.arms for name in (arm.name, arm.label)},
    )
    return files | {"report.html": page.encode()}


def _render(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    with matplotlib.rc_context(STYLE):
        figure.savefig(buffer, format=kind, dpi=150 if kind == "png" else "figure")
    return buffer.getvalue()
