"""The figures of docs/results.md."""

from matplotlib.figure import Figure
from result_tables import Studies, by_name

from mini_transformer.report import detail_figures as cell_figures
from mini_transformer.report.canvas import COLOURS, IntervalBar, canvas, draw_intervals
from mini_transformer.report.load import Comparison

SIZES = {"quick": "The default study", "larger": "100 times the compute"}


def figure_of(study: Comparison, studies: Studies) -> Figure | None:
    if study.ladder:
        return cell_figures.ladder_multiplier(study)
    return _prediction(studies) if study.name == "quick" else None


def _prediction(studies: Studies) -> Figure:
    names = [arm.name for arm in studies["larger"].best_first if arm.name not in ("gelu", "linear")]
    figure, axes = canvas(3.9, xlabel="Test loss minus GELU's (lower is better)", ylim=(len(names) - 0.5, -0.5))
    axes.set_yticks(range(len(names)), names)
    axes.axvline(0, color="#777777", linewidth=0.8)
    intervals = []
    for (study, label), colour, marker, offset in zip(SIZES.items(), COLOURS, "os", (-0.18, 0.18)):
        found = [by_name(studies[study])[name].difference for name in names]
        rows = [row + offset for row in range(len(names))]
        axes.plot([gap.diff or 0 for gap in found], rows, marker, color=colour, markersize=5, label=label)
        intervals += [IntervalBar(row, gap.low, gap.high, colour) for row, gap in zip(rows, found)]
    draw_intervals(axes, intervals, upright=False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False, handletextpad=0.1, columnspacing=1)
    return figure
