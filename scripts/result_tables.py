"""The tables of docs/results.md, as Markdown."""

from collections.abc import Callable
from statistics import fmean

from scipy.stats import spearmanr

from mini_transformer.report import tables
from mini_transformer.report.arms import StoredArm
from mini_transformer.report.load import Comparison
from mini_transformer.report.tables import to_markdown
from mini_transformer.stats.verdicts import DECIDED, Difference

Studies = dict[str, Comparison]
LEFT_OUT = ("Parameters", "FLOPs/token", "p", "In time", "Differs by", "FLOPs", "Baseline, same seeds")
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
# The first FFN's loss minus the second's. docs/results.md names the sources.
DECODER_ONLY = {
    ("swiglu", "gelu"): "-0.014 at 10.6M (micro-lm), about 0 at 124M (llm.c), -0.005 to -0.019 at 1.3B (PolyCom)",
    ("geglu", "gelu"): "-0.022 (micro-lm)",
    ("gelu", "relu"): "-0.005 to -0.010 (PolyCom)",
    ("relu2", "swiglu"): "+0.001 (micro-lm)",
}


def by_name(study: Comparison) -> dict[str, StoredArm]:
    return {arm.name: arm for arm in study.arms}


def as_in_the_report(study: Comparison, _: Studies) -> str:
    header, rows = tables.ladder_table(study.ladder) if study.ladder else tables.main_table(study)
    kept = [i for i, name in enumerate(header) if name not in LEFT_OUT]
    return to_markdown(([header[i] for i in kept], [[row[i] for i in kept] for row in rows]), [])


def gap_to(name: str, study: Comparison, baseline: str) -> float:
    arms = by_name(study)
    return (arms[name].difference.diff or 0) - (arms[baseline].difference.diff or 0)


def _fate(laptop: Difference, larger: Difference, margin: float) -> str:
    """What the larger model makes of a verdict. It judges the sign of a gap even within the margin."""
    if laptop.verdict not in DECIDED:
        return ""
    assert larger.low is not None and larger.high is not None
    if laptop.verdict == "equivalent":
        if larger.verdict == "equivalent":
            return "confirmed"
        return "reversed" if larger.low > margin or larger.high < -margin else "open"
    if larger.low <= 0 <= larger.high:
        return "open"
    return "confirmed" if (larger.high < 0) == (laptop.verdict == "better") else "reversed"


def prediction(_: Comparison, studies: Studies) -> str:
    small, large = by_name(studies["quick"]), by_name(studies["larger"])
    names = [arm.name for arm in studies["larger"].best_first if arm.name != "gelu"]
    margin = studies["quick"].record.margin or 0
    fates = {name: _fate(small[name].difference, large[name].difference, margin) for name in names}

    def cells(found: Difference) -> list[str]:
        assert found.low is not None and found.high is not None
        return [f"{found.diff:+.3f} ± {(found.high - found.low) / 2:.3f}", found.verdict]

    def agreement(among: list[str]) -> list[str]:
        gaps = [[gap_to(name, studies[size], "gelu") for name in among] for size in ("quick", "larger")]
        miss = fmean(abs(ours - theirs) for ours, theirs in zip(*gaps))
        counts = [str([fates[name] for name in among].count(fate)) for fate in ("confirmed", "open", "reversed")]
        return [f"{spearmanr([0, *gaps[0]], [0, *gaps[1]]).statistic:.2f}", f"{miss:.3f}", *counts]

    rows = [[name, *cells(small[name].difference), *cells(large[name].difference), fates[name]] for name in names]
    header = ["FFN", "Gap in quick", "Verdict", "Gap in larger", "Verdict", "The first verdict is"]
    summary = [["All", *agreement(names)], ["Without linear", *agreement([name for name in names if name != "linear"])]]
    summary_header = ["FFNs", "Rank correlation", "Mean miss", "Confirmed", "Open", "Reversed"]
    return f"{to_markdown((header, rows), [])}\n{to_markdown((summary_header, summary), [])}"


def beside_the_paper(_: Comparison, studies: Studies) -> str:
    gaps = [[gap_to(name, studies[size], "relu") for name in PAPER] for size in ("quick", "larger")]
    paper = list(PAPER.values())
    rows = [[name, *(f"{gap:+.3f}" for gap in found)] for name, *found in zip(PAPER, *gaps, paper) if name != "relu"]
    rows.append(["Rank correlation with T5", *(f"{spearmanr(ours, paper).statistic:.2f}" for ours in gaps), ""])
    pairs = [
        [f"{name} - {other}", *(f"{gap_to(name, studies[size], other):+.3f}" for size in ("quick", "larger")), found]
        for (name, other), found in DECODER_ONLY.items()
    ]
    both = (["Gap to ReLU", "quick", "larger", "T5"], rows), (["Gap", "quick", "larger", "Decoder-only"], pairs)
    return "\n".join(to_markdown(table, []) for table in both)


def stability(study: Comparison, _: Studies) -> str:
    found = {(row["variant"], row["score"]): row for row in study.scores}

    def cell(arm: StoredArm, score: str) -> str:
        row = found[arm.name, score]
        gap = "" if row["diff"] is None else f" ({row['low']:+.2f} to {row['high']:+.2f})"
        return f"{row['mean']:.2f}{gap}"

    rows = [
        [arm.name, cell(arm, "spikes"), arm.difference.verdict, cell(arm, "plateaus"), cell(arm, "loss")]
        for arm in study.arms
    ]
    return to_markdown((["Arm", "Spikes in a run", "Verdict", "Plateaus in a run", "Test loss"], rows), [])


TABLES: dict[str, Callable[[Comparison, Studies], str]] = {
    "quick": prediction,
    "larger": beside_the_paper,
    "stability": stability,
    **dict.fromkeys(("headline", "ratios", "optimisers"), as_in_the_report),
}
