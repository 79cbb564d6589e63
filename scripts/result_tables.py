"""The tables of docs/results.md, as Markdown."""

from collections.abc import Callable
from statistics import fmean

from scipy.stats import spearmanr

from mini_transformer.analysis.comparison import Comparison
from mini_transformer.analysis.outcomes import Outcome
from mini_transformer.analysis.score_table import score_rows
from mini_transformer.report import tables
from mini_transformer.report.tables import interval, number, to_markdown

Studies = dict[str, Comparison]
LEFT_OUT = ("Parameters", "FLOPs/token", "p", "In time")
# Each FFN's log-perplexity minus ReLU's after 65,536 steps, as published by Shazeer (2020), arXiv 2002.05202.
PAPER = {
    "relu": 0.0,
    "silu": -0.003,
    "gelu": -0.014,
    "glu": -0.015,
    "bilinear": -0.037,
    "reglu": -0.044,
    "swiglu": -0.053,
    "geglu": -0.055,
}


def by_name(study: Comparison) -> dict[str, Outcome]:
    return {arm.name: arm for arm in study.arms}


def as_in_the_report(study: Comparison, _: Studies) -> str:
    header, rows = tables.ladder_table(study.ladder) if study.ladder else tables.main_table(study)
    kept = [i for i, name in enumerate(header) if name not in LEFT_OUT]
    return to_markdown(([header[i] for i in kept], [[row[i] for i in kept] for row in rows]), [])


def beside_the_paper(study: Comparison, _: Studies) -> str:
    arms, scores = by_name(study), {(row.variant, row.score): row.mean for row in score_rows(study)}
    rows = []
    for name in dict.fromkeys([*PAPER, *arms]):
        row = arms[name].summary
        int8_cost = (scores[name, "int8"] or 0) - (row.loss_mean or 0)
        verdict = [number(row.diff, "+.4f"), interval(row.low, row.high), row.verdict]
        further = [
            number(PAPER.get(name) or None, "+.3f"),
            f"{int8_cost:+.4f}",
            number(scores[name, "sparsity"], ".0%"),
        ]
        rows.append([name, number(row.lr, "g"), str(row.n), *verdict, *further])
    header = ["FFN", "LR", "Seeds", "Gap", "95% interval", "Verdict", "Paper's gap", "Cost of int8", "Sparsity"]
    correlation = spearmanr([arms[name].difference.diff or 0 for name in PAPER], list(PAPER.values())).statistic
    closing = f"ReLU's test loss is {study.baseline.summary.loss_mean:.3f}."
    closing += f" Over the eight FFNs, the rank correlation with the paper is {correlation:.2f}."
    return f"{to_markdown((header, rows), [])}\n{closing}\n"


def beside_local_mixing(study: Comparison, studies: Studies) -> str:
    plain, mixed = by_name(study), by_name(studies["shazeer2020"])

    def cells(arm: Outcome) -> list[str]:
        found = arm.difference
        return [f"{found.diff:+.4f} ({interval(found.low, found.high)})", found.verdict]

    rows = [[name, *cells(mixed[name]), *cells(arm)] for name, arm in plain.items() if arm is not study.baseline]
    gaps = [[arms[name].difference.diff or 0 for name in plain] for arms in (mixed, plain)]
    header = ["FFN", "Gap with local mixing", "Verdict", "Gap on plain blocks", "Verdict"]
    closing = f"Over these FFNs and ReLU, the rank correlation is {spearmanr(*gaps).statistic:.2f}."
    return f"{to_markdown((header, rows), [])}\n{closing}\n"


def beside_three_layers(_: Comparison, studies: Studies) -> str:
    small, large = (by_name(studies[name]) for name in ("one_layer", "three_layers"))
    gaps = {name: (small[name].difference.diff or 0, large[name].difference.diff or 0) for name in small}
    misses = {name: abs(ours - theirs) for name, (ours, theirs) in gaps.items() if name != "gelu"}
    rows = [[name, f"{gaps[name][0]:+.4f}", f"{gaps[name][1]:+.4f}", f"{miss:.4f}"] for name, miss in misses.items()]
    with_control = fmean(misses.values())
    del gaps["linear"], misses["linear"]
    closing = (
        f"Without the control, the mean miss is {fmean(misses.values()):.4f}, and the rank correlation of these FFNs "
        f"and GELU is {spearmanr(list(gaps.values())).statistic:.2f}. With it, the mean miss is {with_control:.4f}."
    )
    header = ["FFN", "Gap with one layer", "Gap with three layers", "Miss"]
    return f"{to_markdown((header, rows), [])}\n{closing}\n"


def runs_with(arm: Outcome, kind: str) -> int:
    return sum(bool(trial.result.events.get(kind)) for trial in arm.stage("confirm"))


def events_by_lr(study: Comparison, _: Studies) -> str:
    rows = []
    for arm in sorted(study.arms, key=lambda arm: arm.cell_index):
        counts = [str(runs_with(arm, kind)) for kind in ("spike", "plateau", "diverged")]
        loss = number(arm.summary.loss_mean, ".3f")
        rows.append([arm.label, number(arm.summary.lr, "g"), str(len(arm.stage("confirm"))), *counts, loss])
    return to_markdown((["FFN", "LR", "Runs", "With a spike", "With a plateau", "Diverged", "Test loss"], rows), [])


TABLES: dict[str, Callable[[Comparison, Studies], str]] = {
    "one_layer": beside_three_layers,
    "three_layers": beside_three_layers,
    "shazeer2020": beside_the_paper,
    "shazeer2020_english": beside_the_paper,
    "plain_blocks": beside_local_mixing,
    "headline": as_in_the_report,
    "ratios": as_in_the_report,
    "optimisers": as_in_the_report,
    "stability": events_by_lr,
}
