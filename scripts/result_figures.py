"""The figures of docs/results.md."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from result_tables import PAPER, Studies, by_name

from mini_transformer.analysis.comparison import Comparison
from mini_transformer.report import cell_figures
from mini_transformer.report.canvas import COLOURS, IntervalBar, canvas, draw_intervals

TEXTS = {"shazeer2020": "Here, on Python code", "shazeer2020_english": "Here, on English"}
DEPTHS = {"one_layer": "study=quick", "three_layers": "Three layers, from a random start"}


def figure_of(study: Comparison) -> Figure | None:
    if study.ladder:
        return cell_figures.ladder_multiplier(study)
    return cell_figures.gap_by_cell(study) if study.name == "optimisers" else None


def beside_the_paper(studies: Studies) -> Figure:
    """Each FFN's gap to ReLU on both texts, with its interval, and the gap that Shazeer published."""
    names = sorted(set(PAPER) - {"relu"}, key=PAPER.__getitem__)
    figure, axes = _two_studies(studies, TEXTS, names, "ReLU")
    axes.plot([PAPER[name] for name in names], range(len(names)), "kD", markersize=5, label="Shazeer (2020)")
    return _with_legend(figure)


def beside_three_layers(studies: Studies) -> Figure:
    names = [arm.name for arm in studies["three_layers"].best_first if arm.name not in ("gelu", "linear")]
    return _with_legend(_two_studies(studies, DEPTHS, names, "GELU")[0])


def _two_studies(studies: Studies, labels: dict[str, str], names: list[str], baseline: str) -> tuple[Figure, Axes]:
    figure, axes = canvas(3.9, xlabel=f"Test loss minus {baseline}'s (lower is better)", ylim=(len(names) - 0.5, -0.5))
    axes.set_yticks(range(len(names)), names)
    axes.axvline(0, color="#777777", linewidth=0.8)
    intervals = []
    for (study, label), colour, marker, offset in zip(labels.items(), COLOURS, "os", (-0.22, 0.22)):
        found = [by_name(studies[study])[name].difference for name in names]
        rows = [row + offset for row in range(len(names))]
        axes.plot([gap.diff or 0 for gap in found], rows, marker, color=colour, markersize=5, label=label)
        intervals += [IntervalBar(row, gap.low, gap.high, colour) for row, gap in zip(rows, found)]
    draw_intervals(axes, intervals, upright=False)
    return figure, axes


def _with_legend(figure: Figure) -> Figure:
    figure.legend(loc="outside upper center", ncols=3, frameon=False, handletextpad=0.1, columnspacing=1)
    return figure
