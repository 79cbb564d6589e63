"""What the figures share. An arm has one colour and marker in all of them, and a cell one dash."""

import math
import re
import textwrap
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from mini_transformer.report.arms import StoredArm
from mini_transformer.report.judged import JudgedStudy

# Okabe and Ito's palette without its yellow, then five of Paul Tol's muted one. Markers and dashes back them up.
COLOURS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"),
    *("#882255", "#999933", "#332288", "#44AA99", "#888888"),
)
MARKERS, DASHES = "osD^vP<X>*h", ("-", "--", ":", "-.")
STYLE: Any = {
    "text.parse_math": False,  # a $ in an arm's name is text
    "pdf.fonttype": 42,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 10,
}
WIDTH, POINTS, MOST_LINES = 5.6, 60, 8
LABEL_WIDTH, LONGEST_WORD = 20, 30  # characters


def arm_style(arm: StoredArm, **changes: Any) -> dict[str, Any]:
    colour, marker = COLOURS[arm.index % len(COLOURS)], MARKERS[arm.index % len(MARKERS)]
    dash = DASHES[(arm.index // 7 + arm.cell_index) % len(DASHES)]
    return {"color": colour, "marker": marker, "linestyle": dash, "markersize": 4, **changes}


def canvas(height: float = 3.4, **labels: Any) -> tuple[Figure, Axes]:
    figure = Figure((WIDTH, height), layout="constrained")
    return figure, figure.add_subplot(**labels)


def panels(count: int, height: float, width: float = WIDTH, **shared: Any) -> tuple[Figure, list[Axes]]:
    """`height` is that of a row. Many panels get a wider figure."""
    columns = min(count, 3 if count < 10 else 5)
    rows = math.ceil(count / columns)
    figure = Figure((width * max(columns / 4, 1), height * rows), layout="constrained")
    all_axes = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for spare in all_axes[count:]:
        spare.remove()
    return figure, all_axes[:count]


def few_arms(study: JudgedStudy) -> list[StoredArm]:
    """Chooses the arms that get a line each: the baseline, and as many of the best as can be told apart."""
    labels = list(dict.fromkeys([study.baseline.label, *(arm.label for arm in study.best_first)]))[:MOST_LINES]
    return [arm for arm in study.featured if arm.label in labels]


def shorten(name: str) -> str:
    """Cuts a name to one line. It keeps both ends, since that is where names tend to differ."""
    return name if len(name) <= LONGEST_WORD else f"{name[:12]}\u2026{name[-17:]}"


class IntervalBar(NamedTuple):
    at: float
    low: float | None  # None: there is no interval to draw
    high: float | None
    colour: str


def draw_intervals(axes: Axes, bars: list[IntervalBar], upright: bool) -> None:
    """Call it last, since it fixes the limits. An infinite end runs to the edge."""
    spans = [(at, low, high, colour) for at, low, high, colour in bars if low is not None and high is not None]
    for at, low, high, _ in spans:
        for end in filter(math.isfinite, (low, high)):
            axes.update_datalim([(at, end) if upright else (end, at)])
    axes.autoscale_view()
    first, last = axes.get_ylim() if upright else axes.get_xlim()
    for at, low, high, colour in spans:
        across, along = [at, at], [max(low, first), min(high, last)]
        x, y = (across, along) if upright else (along, across)
        axes.plot(x, y, color=colour, linewidth=2, solid_capstyle="butt", scalex=False, scaley=False)


def wrap(name: str, width: int) -> list[str]:
    """A line ends between words, or after the = of a long setting. Only a very long word is cut."""
    parts = [part for word in name.split() for part in (re.split("(?<==)", word) if len(word) > width else [word])]
    pieces = [piece for part in parts for piece in textwrap.wrap(part, LONGEST_WORD, break_on_hyphens=False)]
    lines = textwrap.wrap(" ".join(pieces), width, break_long_words=False, break_on_hyphens=False)
    return [line.replace("= ", "=") for line in lines]


def _labels(arms: list[StoredArm]) -> tuple[list[str], list[int]]:
    """The arms' names, wrapped so that a long one leaves room for the plot, and how many lines each takes."""
    wrapped = [wrap(arm.name, LABEL_WIDTH) for arm in arms]
    return ["\n".join(lines) for lines in wrapped], [len(lines) for lines in wrapped]


def _longest_line(names: list[str]) -> int:
    return max(len(line) for name in names for line in name.split("\n"))


def with_legend(figure: Figure, arms: list[StoredArm]) -> Figure:
    names, lines = _labels(arms)
    columns = min(max(52 // (6 + _longest_line(names)), 1), 4)
    tallest = max(part.sum() for part in np.array_split(lines, columns))
    figure.set_figheight(figure.get_figheight() + 0.22 * tallest)
    handles = [Line2D([], [], **arm_style(arm)) for arm in arms]
    figure.legend(handles, names, loc="outside lower center", ncols=columns, frameon=False)
    return figure


def by_arm(arms: list[StoredArm], xlabel: str) -> tuple[Figure, Axes]:
    names, lines = _labels(arms)
    row = max(0.32, 0.1 * sum(sorted(lines)[-2:]))  # inches: the two tallest names may be neighbours
    figure, axes = canvas(1.0 + row * len(names), xlabel=xlabel, ylim=(len(names) - 0.4, -0.6))
    figure.set_figwidth(WIDTH + 0.1 * max(_longest_line(names) - LABEL_WIDTH, 0))
    axes.set_yticks(range(len(names)), names)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    return figure, axes
