"""The figures of a study with cells, a ladder among them."""

import math
from dataclasses import replace

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, NullLocator

from mini_transformer.analysis.comparison import Comparison
from mini_transformer.analysis.outcomes import StoredArm
from mini_transformer.analysis.pairs import compared_pairs
from mini_transformer.analysis.verdicts import DECIDED
from mini_transformer.report.canvas import (
    MOST_LINES,
    WIDTH,
    IntervalBar,
    arm_style,
    canvas,
    draw_intervals,
    panels,
    shorten,
    with_legend,
    wrap,
)


def _first_of_each(study: Comparison) -> list[StoredArm]:
    return [replace(arms[0], name=label, cell_index=0) for label, arms in study.by_label.items()]


def gap_by_cell(study: Comparison) -> Figure | None:
    """Each arm's difference from the baseline of its cell, with its 95% interval."""
    if len(cells := list(study.baselines)) < 2 or study.record.checks:
        return None
    figure, axes = canvas(ylabel=f"Difference in {study.metric_name}", xlim=(-0.5, len(cells) - 0.5))
    axes.axhline(0, color=arm_style(study.baseline)["color"], linewidth=1.2)
    axes.set_xticks(range(len(cells)), ["\n".join(wrap(cell, max(60 // len(cells), 8))) for cell in cells])
    compared, intervals = [arm for arm in study.arms if arm.difference.diff is not None], []
    for arm in compared:
        x, found = cells.index(arm.cell) + 0.6 * ((arm.index + 0.5) / len(study.by_label) - 0.5), arm.difference
        axes.plot(x, found.diff or 0, **arm_style(arm, linestyle="", markersize=6))
        intervals.append(IntervalBar(x, found.low, found.high, arm_style(arm)["color"]))
    draw_intervals(axes, intervals, upright=True)
    return with_legend(figure, _first_of_each(study))


def checks(study: Comparison) -> Figure | None:
    """Each comparison in the main cell and in its checks, with 95% intervals. A hollow mark has no verdict or an open
    one, a dotted line is the main gap, and a star marks a gap that differs from it."""
    pairs, cells = compared_pairs(study), list(study.baselines)
    if len(pairs) > MOST_LINES:
        pairs = {labels: found for labels, found in pairs.items() if labels[1] == study.baseline.label}
    if not study.record.checks or len(cells) < 2 or not pairs:
        return None
    figure, all_axes = panels(len(pairs), height=1.2 + 0.3 * len(cells), sharey=True, width=1.3 * WIDTH)
    for axes, ((label, against), found) in zip(all_axes, pairs.items()):
        style = arm_style(study.by_label[label][0], linestyle="", markersize=7)
        axes.axvline(0, color="#777777", linewidth=0.8)
        axes.axvline(found[0].gap.diff or 0, color=style["color"], linewidth=0.8, linestyle=":")
        placed = [(cells.index(pair.cell), pair) for pair in found if pair.gap.diff is not None]
        for y, pair in placed:
            face = style["color"] if pair.gap.verdict in DECIDED else "white"
            axes.plot(pair.gap.diff or 0, y, **style, markerfacecolor=face, zorder=3)
            if pair.differs_from_main:
                axes.text(1, y, "*", transform=axes.get_yaxis_transform(), va="center", fontsize=14)
        axes.set_yticks(range(len(cells)), map(shorten, cells))
        axes.set_ylim(len(cells) - 0.4, -0.6)
        axes.set_title(f"{shorten(label)}\nminus {shorten(against)}", fontsize=10)
        axes.xaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5]))
        bars = [IntervalBar(y, pair.gap.low, pair.gap.high, style["color"]) for y, pair in placed]
        draw_intervals(axes, bars, upright=False)
    figure.supxlabel(f"Difference in {study.metric_name}", fontsize=10)
    return figure


def ladder_loss(study: Comparison) -> Figure | None:
    """Final loss against training FLOPs: the mean over seeds on each rung."""
    if not study.ladder:
        return None
    figure, axes = canvas(xlabel="Training FLOPs", ylabel=study.loss_name.capitalize(), xscale="log")
    axes.xaxis.set_major_formatter("{x:.0e}")  # the default is mathtext, which STYLE turns off
    axes.xaxis.set_minor_formatter(NullFormatter())
    for arm in _first_of_each(study):
        rungs = study.ladder.rungs[arm.label]
        axes.plot([rung.flops for rung in rungs], np.array([rung.loss_mean for rung in rungs], float), **arm_style(arm))
    return with_legend(figure, _first_of_each(study))


def ladder_multiplier(study: Comparison) -> Figure | None:
    """The compute that the baseline needs to reach an arm's loss, over the arm's own, with its 95% interval."""
    if not study.ladder or not study.ladder.in_flops.falls:
        return None
    figure, axes = canvas(xlabel="Width", ylabel="Compute multiplier", xscale="log")
    axes.axhline(1, color=arm_style(study.baseline)["color"], linewidth=1.2)
    others, intervals = [arm for arm in _first_of_each(study) if arm.label != study.baseline.label], []
    for place, arm in enumerate(others):
        rungs = study.ladder.rungs[arm.label]
        widths = np.array([rung.d_model for rung in rungs]) * 1.02 ** (place - (len(others) - 1) / 2)
        axes.plot(
            widths, np.array([rung.multiplier for rung in rungs], float), **arm_style(arm, markersize=6), linewidth=1
        )
        for x, rung in zip(widths, rungs):
            low = -math.inf if rung.multiplier_low == 0 else rung.multiplier_low  # an open end
            intervals.append(IntervalBar(x, low, rung.multiplier_high, arm_style(arm)["color"]))
    draw_intervals(axes, intervals, upright=True)
    ticks = [rung.d_model for rung in study.ladder.rungs[study.baseline.label]]
    axes.set_xticks(ticks, map(str, ticks))
    axes.xaxis.set_minor_locator(NullLocator())
    return with_legend(figure, _first_of_each(study))
