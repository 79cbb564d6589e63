"""The figures of docs/results.md."""

from collections.abc import Callable

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from public_tables import SOURCES, reference
from result_tables import Studies, arms_of

from mini_transformer.report.canvas import COLOURS, IntervalBar, draw_intervals
from mini_transformer.report.detail_figures import ladder_multiplier

BASELINES = {"gelu": "GELU", "swiglu": "SwiGLU"}
MARKS = {  # each source's label, marker and colour
    "golf": ("golf, 17M", "s", COLOURS[1]),
    "GoLU": ("GoLU, 124M", "D", COLOURS[2]),
    "Shazeer": ("Shazeer, T5", "^", COLOURS[3]),
    "Narang": ("Narang, T5", "v", COLOURS[11]),
    "thin": ("thin, 28M", "P", COLOURS[4]),
}


def beside_the_tables(studies: Studies) -> Figure:
    """thin has no GELU, so its gaps get a panel of their own."""
    arms = arms_of(studies, "quick")
    names = sorted(arms.keys() - {"linear"}, key=lambda name: arms[name].difference.diff or 0)
    figure = Figure((8.4, 5.0), layout="constrained")
    for axes, baseline in zip(figure.subplots(1, 2, sharey=True, width_ratios=[4, 3]), BASELINES):
        axes.set(xlabel=f"Loss minus {BASELINES[baseline]}'s (lower is better)", ylim=(len(names) - 0.5, -0.5))
        axes.set_yticks(range(len(names)), names)
        axes.axvline(0, color="#777777", linewidth=0.8)
        for row in range(0, len(names), 2):
            axes.axhspan(row - 0.5, row + 0.5, color="#F4F4F4", linewidth=0, zorder=0)
        _draw_gaps(axes, studies, names, baseline)
    figure.legend(loc="outside upper center", ncols=6, frameon=False, handletextpad=0, columnspacing=0.6)
    return figure


def _draw_gaps(axes: Axes, studies: Studies, names: list[str], baseline: str) -> None:
    sources = {source: table for source, table in SOURCES.items() if reference(table) == baseline}
    arms = arms_of(studies, "quick", baseline)
    rows = {name: row for row, name in enumerate(names) if name != baseline}
    rows = {name: row for name, row in rows.items() if baseline == "gelu" or name in SOURCES["thin"]}
    ours = {row - 0.2: arms[name].difference for name, row in rows.items()}
    label = "Ours, 115k" if baseline == "gelu" else None
    axes.plot([gap.diff or 0 for gap in ours.values()], list(ours), "o", color=COLOURS[0], markersize=5, label=label)
    axes.plot(0, names.index(baseline), "o", color="#777777", markersize=5)
    for source, table in sources.items():
        label, marker, colour = MARKS[source]
        points = [(table[name] - table[baseline], row + 0.2) for name, row in rows.items() if name in table]
        axes.plot(*zip(*points), marker, color=colour, markerfacecolor="none", markersize=5.5, label=label)
    draw_intervals(axes, [IntervalBar(at, gap.low, gap.high, COLOURS[0]) for at, gap in ours.items()], upright=False)


# By the folder of docs/results that holds it.
FIGURES: dict[str, Callable[[Studies], Figure | None]] = {
    "public_ffns": beside_the_tables,
    "headline": lambda studies: ladder_multiplier(studies["headline"]),
}
