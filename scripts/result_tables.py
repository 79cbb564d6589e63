"""The tables of docs/results.md."""

from collections.abc import Callable
from statistics import fmean

from public_tables import GPTS, SIGNS, SOURCES, Gaps, misses, most_missed, only, reference

from mini_transformer.console import amount
from mini_transformer.report import prose
from mini_transformer.report.arms import StoredArm
from mini_transformer.report.derived import ScoreRow, score_rows, training_flops
from mini_transformer.report.load import Comparison, load_study
from mini_transformer.report.tables import Grid
from mini_transformer.stats.verdicts import Difference, change_in_gap

Studies = dict[str, Comparison]
# What the page calls each set of our gaps, with its study and its cell.
OURS = {
    "quick": ("public_ffns", "main"),
    "gain 1": ("public_ffns", "gain_1"),
    "half LR": ("public_ffns", "half_lr"),
    "one hour": ("one_hour", ""),
    "larger": ("larger", ""),
}
SIZES = "quick", "one hour", "larger"


def arms_of(studies: Studies, ours: str, baseline: str = "gelu") -> dict[str, StoredArm]:
    """The arms by label, each judged against `baseline`. There are none if the study lacks that FFN."""
    name, cell = OURS[ours]
    study = studies[name]
    if baseline not in study.by_label:
        return {}
    if baseline != study.baseline.label:
        study = load_study(study.folder, baseline)
    return {arm.label: arm for arm in study.in_cell(cell)}


def gaps_of(studies: Studies, ours: str) -> Gaps:
    return {label: arm.difference.diff or 0.0 for label, arm in arms_of(studies, ours).items()}


def with_interval(gap: Difference | ScoreRow, spec: str = ".3f") -> str:
    assert gap.low is not None and gap.high is not None
    return f"{gap.diff:+{spec}} ± {(gap.high - gap.low) / 2:{spec}}"


def _gap(table: Gaps, name: str, base: str | None) -> str:
    return f"{table[name] - table[base]:+.3f}" if name != base and name in table and base in table else ""


def sizes(studies: Studies) -> Grid:
    header = ["Study", "Layers", "Width", "Parameters", "Tokens", "Compute", "Start", "Tuned for each FFN"]
    rows, least = [], training_flops(arms_of(studies, "quick")["gelu"])
    for ours in SIZES:
        gelu = arms_of(studies, ours)["gelu"]
        model, compute = gelu.config.model, f"{training_flops(gelu) / least:.0f}x"
        counts = map(amount, (model.n_layers, model.d_model, gelu.params["total"], gelu.tokens))
        start = "local" if gelu.config.arch.init == "local" else "random"
        rows.append([ours, *counts, compute, start, "LR and gain" if gelu.gain_search.losses else "nothing"])
    return header, rows


def gaps(studies: Studies) -> Grid:
    quick = arms_of(studies, "quick")
    others = {ours: gaps_of(studies, ours) for ours in ("gain 1", "half LR", "larger")} | SOURCES
    rows = [
        [name, with_interval(arm.difference), *(_gap(table, name, reference(table)) for table in others.values())]
        for name, arm in sorted(quick.items(), key=lambda item: item[1].difference.diff or 0)
        if name != "gelu"
    ]
    return ["FFN", "quick", *(name.replace("thin", "thin, to SwiGLU") for name in others)], rows


def mean_misses(studies: Studies) -> Grid:
    def mean_miss(table: Gaps, source: Gaps) -> str:
        found = misses(table, source)
        return f"{fmean(found.values()):.3f} ({len(found)})" if found and table is not source else ""

    quick = gaps_of(studies, "quick")
    tables = {ours: gaps_of(studies, ours) for ours in ("quick", "gain 1", "half LR", "larger")}
    tables |= {"no gaps": dict.fromkeys(quick, 0.0)} | SOURCES
    rows = [[name, *(mean_miss(table, source) for source in SOURCES.values())] for name, table in tables.items()]

    by_sources, by_quick = ["other sources"], ["quick, on their FFNs"]
    for source in SOURCES.values():
        peers = [table for table in SOURCES.values() if table is not source and misses(table, source)]
        by_sources.append(f"{fmean(fmean(misses(peer, source).values()) for peer in peers):.3f}")
        by_quick.append(f"{fmean(fmean(misses(only(quick, peer), source).values()) for peer in peers):.3f}")
    return ["Miss of", *SOURCES], [*rows, by_sources, by_quick]


def signs(studies: Studies) -> Grid:
    def cell(ours: str, name: str, other: str) -> str:
        if (arm := arms_of(studies, ours, other).get(name)) is None:
            return ""
        gap = arm.difference
        assert gap.low is not None and gap.high is not None
        return with_interval(gap) + (", found" if gap.high < 0 else ", reversed" if gap.low > 0 else "")

    rows = []
    for name, other in SIGNS:
        published = [
            f"{table[name] - table[other]:+.3f}" for table in GPTS.values() if name in table and other in table
        ]
        rows.append([f"{name} - {other}", ", ".join(published), *(cell(ours, name, other) for ours in SIZES)])
    return ["Gap", "The GPTs", *SIZES], rows


def more_time(studies: Studies) -> Grid:
    rows, missed = [], {ours: list[float]() for ours in SIZES[:2]}
    for source, table in GPTS.items():
        base = str(reference(table))
        quick, hour, larger = (arms_of(studies, ours, base) for ours in SIZES)
        for name in (name for name in hour if name in table and name != base):
            before, after = quick[name].difference, hour[name].difference
            change = change_in_gap(after, before, family=1)
            assert change and before.diff is not None and after.diff is not None
            missed["quick"].append(abs(before.diff - table[name]))
            missed["one hour"].append(abs(after.diff - table[name]))
            moves = "nearer" if missed["one hour"][-1] < missed["quick"][-1] else "further"
            if not change[1] <= 0 <= change[2]:
                moves = f"clearly {moves}"
            in_larger = f"{larger[name].difference.diff:+.3f}" if name in larger else ""
            published = f"{table[name]:+.3f} ({source})"
            rows.append([f"{name} - {base}", published, f"{before.diff:+.3f}", with_interval(after), moves, in_larger])
    quick_miss, hour_miss = (f"{fmean(found):.3f}" for found in missed.values())
    rows.append(["Mean miss", "", quick_miss, hour_miss, "", ""])
    return ["Gap", "Published", "quick", "one hour", "Moves", "larger"], rows


def worst(studies: Studies) -> Grid:
    found = list(most_missed(gaps_of(studies, "quick")).items())[:5]
    return ["FFN", *(name for name, _ in found)], [["Mean miss", *(f"{miss:.3f}" for _, miss in found)]]


def by_cell(study: Comparison, text: Callable[[StoredArm], str], with_baseline: bool = False) -> Grid:
    """A row for each arm, and a column for each cell."""
    shown = {label: arms for label, arms in study.by_label.items() if with_baseline or label != study.baseline.label}
    return ["Arm", *study.baselines], [[label, *map(text, arms)] for label, arms in shown.items()]


def verdicts(study: Comparison) -> Grid:
    return by_cell(study, lambda arm: f"{with_interval(arm.difference)}, {arm.difference.verdict}")


def multipliers(study: Comparison) -> Grid:
    def text(arm: StoredArm) -> str:
        assert study.ladder
        rung = study.ladder.rungs[arm.label][arm.cell_index]
        return prose.times(rung.multiplier, rung.multiplier_low, rung.multiplier_high)

    return by_cell(study, text)


def score(study: Comparison, name: str) -> Grid:
    """The baseline's mean, and each other arm's gap to it."""
    rows = {row.variant: row for row in score_rows(study) if row.score == name}

    def text(arm: StoredArm) -> str:
        row = rows[arm.name]
        return f"{row.mean:.2f}" if row.diff is None else with_interval(row, ".2f")

    header, cells = by_cell(study, text, with_baseline=True)
    return [name.capitalize(), *header[1:]], cells


# By the comment that marks its place on the page.
TABLES: dict[str, Callable[[Studies], Grid]] = {
    "sizes": sizes,
    "gaps": gaps,
    "misses": mean_misses,
    "worst": worst,
    "signs": signs,
    "more_time": more_time,
    "headline": lambda studies: multipliers(studies["headline"]),
    "ratios": lambda studies: verdicts(studies["ratios"]),
    "optimisers": lambda studies: verdicts(studies["optimisers"]),
    "spikes": lambda studies: score(studies["stability"], "spikes"),
    "loss": lambda studies: score(studies["stability"], "loss"),
}
