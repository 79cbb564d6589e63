"""The results as CSV, Markdown and LaTeX. In each, an arm's name stays text."""

import csv
import io
import re

from mini_transformer.analysis.comparison import Comparison
from mini_transformer.storage.records import Row

Table = tuple[list[str], list[list[str]]]
LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # at the start of a row, this and * would be read as options of the line break
    "*": "{*}",
}


def number(value: float | None, spec: str) -> str:
    return "" if value is None else format(value, spec)


def main_table(study: Comparison) -> Table:
    header = [
        "Variant",
        "Parameters",
        "LR",
        "Seeds",
        f"{study.loss_name.capitalize()} (sd)",
        "Difference",
        "95% interval",
    ]
    rows = [
        [
            row["variant"],
            f"{row['params']:,}",
            number(row["lr"], "g"),
            f"{row['diverged']} of {row['n'] + row['diverged']} diverged" if row["diverged"] else str(row["n"]),
            number(row["loss_mean"], ".4f") + ("" if row["loss_sd"] is None else f" ({row['loss_sd']:.4f})"),
            number(row["diff"], "+.4f"),
            "" if row["ci_low"] is None else f"{row['ci_low']:+.4f} to {row['ci_high']:+.4f}",
            number(row["p_holm"], ".2g"),
            row["verdict"],
        ]
        for row in study.results
    ]
    return [*header, "p (Holm)", "Verdict"], rows


def cost_table(study: Comparison) -> Table:
    columns = {
        "FFN width": ("ffn_hidden", ""),
        "FFN share": ("ffn_share", ".1%"),
        "Active parameters": ("params_active", ","),
        "FLOPs per token": ("flops_per_token", ","),
        "Tokens per second": ("tokens_per_second", ",.0f"),
        "LR sensitivity": ("lr_sensitivity", ".4f"),
        "Smallest effect findable": ("detectable", ".4f"),
    }
    rows = [[row["variant"], *(number(row[key], spec) for key, spec in columns.values())] for row in study.results]
    return ["Variant", *columns], rows


def event_table(study: Comparison) -> Table:
    kinds = list(study.ended[0].result["events"])
    rows = [
        [arm.name, stage, *(str(sum(trial.result["events"].get(kind, 0) for trial in trials)) for kind in kinds)]
        for arm in study.arms
        for stage in ("tune", "confirm")
        if (trials := arm.stage(stage))
    ]
    return ["Variant", "Stage", *(kind.capitalize() for kind in kinds)], rows


def to_csv(rows: list[Row]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(rows[0])
    for row in rows:
        writer.writerow(f"'{v}" if isinstance(v, str) and re.match(r"\s*[=+@-]|[\t\r]", v) else v for v in row.values())
    return out.getvalue()


def to_markdown(table: Table, notes: list[str]) -> str:
    def escape(text: str) -> str:
        text = re.sub(r"([\\`*_\[\]|~$])", r"\\\1", " ".join(text.split()))
        return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")

    header, rows = table
    lines = [f"| {' | '.join(map(escape, row))} |" for row in (header, *rows)]
    lines.insert(1, "|---|" + "--:|" * (len(header) - 1))
    return "\n".join([*lines, *[""] * bool(notes), *(f"- Note: {escape(note)}" for note in notes), ""])


def to_latex(table: Table, notes: list[str]) -> str:
    def line(row: list[str]) -> str:
        first, *rest = ("".join(LATEX.get(char, char) for char in " ".join(cell.split())) for cell in row)
        return " & ".join([first, *(re.sub(r"(?<!e)[-+](?=\d)", r"$\g<0>$", cell) for cell in rest)]) + r" \\"

    header, rows = table
    comments = [f"% {' '.join(note.split())}" for note in [r"Needs \usepackage{booktabs}.", *notes]]
    top = [rf"\begin{{tabular}}{{l{'r' * (len(header) - 2)}l}}", r"\toprule", line(header), r"\midrule"]
    return "\n".join([*comments, *top, *map(line, rows), r"\bottomrule", r"\end{tabular}", ""])
