"""The results as CSV, Markdown and LaTeX. In each, an arm's name stays text."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from mini_transformer.report.arms import ResultRow, StoredArm
from mini_transformer.report.derived import Ladder, Pair, Rung, ScoreRow, compared_pairs, learned_rows, score_rows
from mini_transformer.report.load import Comparison
from mini_transformer.report.prose import digits, times

Grid = tuple[list[str], list[list[str]]]
SAME_SEEDS = "Baseline, same seeds"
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


def interval(low: float | None, high: float | None, spec: str = ".4f") -> str:
    return "" if low is None else f"{low:+{spec}} to {high:+{spec}}"


def grid(columns: Mapping[str, Callable[[Any], str]], rows: Iterable[object]) -> Grid:
    return list(columns), [[cell(row) for cell in columns.values()] for row in rows]


def _seeds(row: ResultRow) -> str:
    lost = {"diverged": row["diverged"], "failed": row["failed"]}
    total = row["n"] + row["diverged"] + row["failed"]
    told = ", ".join(f"{count} of {total} {how}" for how, count in lost.items() if count)
    return told or str(row["pairs"] or row["n"])


def _events(counts: dict[str, list[int]], row: ResultRow) -> str:
    if not (by_run := counts[row["variant"]]):
        return "not recorded"
    return f"{sum(by_run)} in {sum(map(bool, by_run))} of {len(by_run)} runs" if any(by_run) else "0"


def _mean_and_sd(row: ResultRow, spec: str) -> str:
    over = "metric" if row["paired_mean"] is None else "paired"
    return _with_sd(row[f"{over}_mean"], row[f"{over}_sd"], spec)


def _with_sd(mean: float | None, sd: float | None, spec: str) -> str:
    return number(mean, spec) + ("" if sd is None else f" ({sd:{spec}})")


def verdict_columns(name: str, rows: list[ResultRow]) -> dict[str, Callable[[ResultRow], str]]:
    """`name` is that of what was measured. If arms stopped at different seeds, the baseline has a mean for each."""
    spec = digits((row["metric_mean"] for row in rows), [(row["low"], row["high"]) for row in rows])
    columns: dict[str, Callable[[ResultRow], str]] = {f"{name} (sd)": lambda row: _mean_and_sd(row, spec)}
    shown = {row["cell"]: number(row["metric_mean"], spec) for row in rows if row["verdict"] == "baseline"}
    if any(number(row["baseline_mean"], spec) not in ("", shown[row["cell"]]) for row in rows):
        columns[SAME_SEEDS] = lambda row: number(row["baseline_mean"], spec)
    return columns | {
        "Difference": lambda row: number(row["diff"], f"+{spec}"),
        "95% interval": lambda row: interval(row["low"], row["high"], spec),
        "p": lambda row: number(row["p"], ".2g"),
        "Verdict": lambda row: row["verdict"] + ("" if row["first_diff"] is None else ", on fresh seeds"),
    }


def main_table(study: Comparison, arms: list[StoredArm] | None = None) -> Grid:
    """It has all the arms in the study's order, unless `arms` are given."""
    columns: dict[str, Callable[[ResultRow], str]] = {"Variant": lambda row: row["variant"]}
    if study.is_ours:
        parts = {arm.name: ", ".join(arm.parts_unlike(study.baselines[arm.cell])) for arm in study.arms}
        if any(parts.values()):
            columns["Differs by"] = lambda row: parts[row["variant"]]
        columns |= {
            "Parameters": lambda row: f"{row['params']:,}",
            "FLOPs/token": lambda row: f"{row['flops_per_token']:,}",
        }
    columns |= {"LR": lambda row: ", ".join(filter(None, [number(row["lr"], "g"), row["tuned"]]))}
    if study.is_ours and any(arm.gain_search.losses or arm.config.ffn.gain != 1 for arm in study.arms):
        columns["Gain"] = lambda row: f"{row['gain']:g}"
    columns["Seeds"] = _seeds
    for kind in "spike", "plateau":
        counts = {arm.name: arm.events(kind) for arm in study.arms}
        if any(map(any, counts.values())):
            columns[f"{kind.capitalize()}s"] = partial(_events, counts)
    rows = [arm.row for arm in arms or study.arms]
    columns |= verdict_columns(
        study.metric_name if not study.record.metric.is_loss else study.loss_name.capitalize(), rows
    )
    return grid(columns, rows)


def ranking_table(study: Comparison) -> Grid:
    def loss(arm: StoredArm) -> str:
        return _with_sd(*study.final_loss(arm), ".4f") or "diverged"

    def events(kind: str, arm: StoredArm) -> str:
        return str(sum(counts)) if (counts := arm.events(kind)) else "not recorded"

    columns: dict[str, Callable[[StoredArm], str]] = {
        "Variant": lambda arm: arm.name,
        "Parameters": lambda arm: f"{arm.params['total']:,}",
        "FFN share": lambda arm: f"{arm.row['ffn_share']:.1%}",
    }
    if study.record.seeds > 1:
        columns["Seeds"] = lambda arm: _seeds(arm.row)
    columns |= {
        study.loss_name.capitalize() + " (sd)" * (study.record.seeds > 1): loss,
        "Spikes": partial(events, "spike"),
        "Plateaus": partial(events, "plateau"),
    }
    return grid(columns, study.best_first)


def score_table(study: Comparison, rows: list[ScoreRow] | None = None) -> Grid:
    rows = score_rows(study) if rows is None else rows

    def spec(row: ScoreRow) -> str:
        alike = [other for other in rows if other.score == row.score]
        return digits((other.mean for other in alike), [(other.low, other.high) for other in alike])

    columns: dict[str, Callable[[ScoreRow], str]] = {
        "Variant": lambda row: row.variant,
        "Score": lambda row: row.score,
        "Mean": lambda row: number(row.mean if row.paired_mean is None else row.paired_mean, spec(row)),
        SAME_SEEDS: lambda row: number(row.baseline_mean, spec(row)),
        "Difference": lambda row: number(row.diff, f"+{spec(row)}"),
        "95% interval": lambda row: interval(row.low, row.high, spec(row)),
        "Verdict": lambda row: row.verdict,
    }
    return grid(columns, rows)


def pair_table(study: Comparison, pairs: list[Pair] | None = None) -> Grid:
    pairs = pairs or [pair for cells in compared_pairs(study).values() for pair in cells]
    spec = digits((pair.gap.mean for pair in pairs), [(pair.gap.low, pair.gap.high) for pair in pairs])
    columns: dict[str, Callable[[Pair], str]] = {"Variant": lambda row: row.variant, "Against": lambda row: row.against}
    if len(study.baselines) > 1:
        columns["Cell"] = lambda row: row.cell
    columns |= {
        "Seeds": lambda row: str(row.gap.pairs),
        "Difference": lambda row: number(row.gap.diff, f"+{spec}"),
        "95% interval": lambda row: interval(row.gap.low, row.gap.high, spec),
    }
    if study.record.checks:
        columns["Change from main"] = lambda row: interval(*row.change[1:], spec) if row.change else ""
    columns["Verdict"] = lambda row: row.gap.verdict
    return grid(columns, pairs)


def learned_table(study: Comparison) -> Grid:
    """Shows the learned scalars and vectors of each arm's first seed."""

    def values(row: dict[str, object], when: str) -> str:
        mean, least, most = (row[f"{when}_{key}"] for key in ("mean", "least", "most"))
        return f"{mean:.4g}" + ("" if least == most else f" ({least:.3g} to {most:.3g})")

    first = [(arm.name, arm.finished[0].seed) for arm in study.featured if arm.finished]
    rows = [row for row in learned_rows(study) if (row["variant"], row["seed"]) in first]
    cells = [
        [*(str(row[key]) for key in ("variant", "tensor", "size", "seed")), values(row, "start"), values(row, "end")]
        for row in rows
    ]
    return ["Variant", "Tensor", "Size", "Seed", "Start: mean (range)", "End: mean (range)"], cells


def for_a_paper(study: Comparison) -> dict[str, Grid]:
    """Returns the tables that are written as files, by the files' names."""
    found = {"table": ranking_table(study) if study.is_ranking else main_table(study)}
    if study.ladder:
        found["ladder"] = ladder_table(study.ladder)
    if study.gaps and (study.record.checks or study.record.all_pairs):
        found["checks" if study.record.checks else "pairs"] = pair_table(study)
    if study.record.scores:
        found["scores"] = score_table(study)
    if (learned := learned_table(study))[1]:
        found["learned"] = learned
    return found


def ladder_table(ladder: Ladder) -> Grid:
    columns: dict[str, Callable[[Rung], str]] = {
        "Variant": lambda row: row.variant,
        "Width": lambda row: str(row.d_model),
        "FLOPs": lambda row: f"{row.flops:.2e}",
        ladder.study.loss_name.capitalize(): lambda row: number(row.loss_mean, ".4f"),
        "Difference": lambda row: number(row.diff, "+.4f"),
        "95% interval": lambda row: interval(row.low, row.high),
        "Multiplier": lambda row: (
            "" if row.diff is None else times(row.multiplier, row.multiplier_low, row.multiplier_high)
        ),
        "In time": lambda row: (
            "" if row.diff is None else times(row.time_multiplier, row.time_multiplier_low, row.time_multiplier_high)
        ),
    }
    return grid(columns, [row for rows in ladder.rungs.values() for row in rows])


def cost_table(study: Comparison) -> Grid:
    columns: dict[str, Callable[[ResultRow], str]] = {
        "Variant": lambda row: row["variant"],
        "FFN width": lambda row: str(row["ffn_hidden"]),
        "FFN share": lambda row: f"{row['ffn_share']:.1%}",
        "Active parameters": lambda row: f"{row['params_active']:,}",
        "Tokens per second": lambda row: f"{row['tokens_per_second']:,.0f}",
        "Tuning trials": lambda row: str(row["tuning_runs"]),
        "LR sensitivity": lambda row: number(row["lr_sensitivity"], ".4f"),
        "Smallest effect findable": lambda row: number(
            row["detectable"], digits([row["metric_mean"]], [(row["low"], row["high"])])
        ),
    }
    return grid(columns, [arm.row for arm in study.featured])


def event_table(study: Comparison) -> Grid:
    kinds = list(dict.fromkeys(kind for trial in study.ended for kind, count in trial.result.events.items() if count))
    rows = [
        [arm.name, stage, *map(str, counts)]
        for arm in study.arms
        for stage in ("tune", "confirm", "replicate")
        if any(counts := [sum(trial.result.events.get(kind, 0) for trial in arm.stage(stage)) for kind in kinds])
    ]
    return ["Variant", "Stage", *(kind.capitalize() for kind in kinds)], rows


def to_csv(rows: list[dict[str, object]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(rows[0])
    for row in rows:
        writer.writerow(f"'{v}" if isinstance(v, str) and re.match(r"\s*[=+@-]|[\t\r]", v) else v for v in row.values())
    return out.getvalue()


def to_markdown(table: Grid, notes: list[str]) -> str:
    def escape(text: str) -> str:
        text = re.sub(r"([\\`*_\[\]|~$])", r"\\\1", " ".join(text.split()))
        return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")

    header, rows = table
    lines = [f"| {' | '.join(map(escape, row))} |" for row in (header, *rows)]
    lines.insert(1, "|---|" + "--:|" * (len(header) - 1))
    return "\n".join([*lines, *[""] * bool(notes), *(f"- Note: {escape(note)}" for note in notes), ""])


def to_latex(table: Grid, notes: list[str]) -> str:
    """A table that is wider than the text is scaled down to it, and the notes follow it in small print."""

    def escape(text: str) -> str:
        return "".join(LATEX.get(char, char) for char in " ".join(text.split()))

    def line(row: list[str]) -> str:
        first, *rest = map(escape, row)
        return " & ".join([first, *(re.sub(r"(?<![\w])[-+](?=\d|inf)", r"$\g<0>$", cell) for cell in rest)]) + r" \\"

    header, rows = table
    lines = [
        r"% Needs \usepackage{booktabs}. With graphicx too, a table that is too wide is scaled to fit.",
        r"\begingroup\footnotesize\setlength{\tabcolsep}{4pt}\setbox0=\hbox{%",
        rf"\begin{{tabular}}{{l{'r' * (len(header) - 2)}l}}",
        *(r"\toprule", line(header), r"\midrule", *map(line, rows), r"\bottomrule"),
        r"\end{tabular}}%",
        r"\ifdefined\resizebox\ifdim\wd0>\linewidth\setbox0=\hbox{\resizebox{\linewidth}{!}{\copy0}}\fi\fi",
        r"\noindent\usebox0\par",
        *(rf"\smallskip\noindent\parbox{{\linewidth}}{{\emph{{Note:}} {escape(note)}}}\par" for note in notes),
        r"\endgroup",
    ]
    return "\n".join(lines) + "\n"
