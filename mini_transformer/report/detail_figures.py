"""The figures that go beyond the main result: cells, ladders, and why an arm won or lost."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, NullLocator

from mini_transformer.monitor.events import column
from mini_transformer.monitor.plots import PROBES, SHARES
from mini_transformer.report.arms import StoredArm
from mini_transformer.report.canvas import (
    COLOURS,
    MOST_LINES,
    WIDTH,
    IntervalBar,
    arm_style,
    canvas,
    draw_intervals,
    few_arms,
    panels,
    shorten,
    with_legend,
    wrap,
)
from mini_transformer.report.derived import compared_pairs, gaps_by_token
from mini_transformer.report.load import Comparison
from mini_transformer.stats.verdicts import DECIDED
from mini_transformer.study.records import measured

BY_TOKEN = {"frequency": "How common the target is", "position": "Its position"}
NEGLIGIBLE = 0.005  # of a share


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
    axes.set_xlim(ticks[0] / 1.1, ticks[-1] * 1.1)  # a rung without a verdict has no marks to make room for it
    axes.xaxis.set_minor_locator(NullLocator())
    return with_legend(figure, _first_of_each(study))


def activations(study: Comparison) -> Figure | None:
    """What enters each arm's nonlinearity, in grey, and the function as it was learned, for the middle layer and the
    first seed. The line is the median unit, and a band holds 80% of the units. A gated FFN's other branch is held at 1.
    """
    arms = [arm for arm in study.in_cell(study.baseline.cell) if arm.finished]
    curves = [(arm, curve) for arm in arms if (curve := arm.finished[0].folder.details.get("nonlinearity"))]
    if not curves:
        return None
    figure, all_axes = panels(len(curves), height=2.1, width=1.4 * WIDTH)
    for axes, (arm, curve) in zip(all_axes, curves):
        colour, x = arm_style(arm)["color"], curve["x"]
        low, median, high = np.array([curve["low"], curve["median"], curve["high"]], float)
        heights = 0.9 * np.array(curve["share"]) / max(curve["share"])
        axes.stairs(heights, x, fill=True, color="#DDDDDD", transform=axes.get_xaxis_transform())
        axes.fill_between(x, low, high, color=colour, alpha=0.25, linewidth=0)
        axes.plot(x, median, color=colour)
        axes.set_title("\n".join(wrap(arm.label, 20)), fontsize=10)
    figure.supxlabel("Input of the nonlinearity", fontsize=10)
    return figure


def gap_by_token(study: Comparison) -> Figure | None:
    """Exploratory: the gap in held-out loss by fifths of the targets, and by their position in the context. Each 95%
    interval stands alone and leaves out tuning, so it suggests a question and gives no verdict."""
    base = study.baseline
    arms = [arm for arm in few_arms(study) if arm.cell == base.cell and arm is not base]
    if not (arms := [arm for arm in arms if gaps_by_token(arm, base, "position")]):
        return None
    figure, all_axes = panels(2, height=3.2, sharey=True)
    for axes, (kind, title) in zip(all_axes, BY_TOKEN.items()):
        axes.axhline(0, color=arm_style(base)["color"], linewidth=1.2)
        for place, arm in enumerate(arms):
            names, _, gaps, reaches = zip(*gaps_by_token(arm, base, kind))
            x = np.arange(len(names)) + 0.5 * ((place + 0.5) / len(arms) - 0.5)
            axes.errorbar(x, gaps, reaches, **arm_style(arm), linewidth=1)
        axes.set_xticks(range(len(names)), names, rotation=40, ha="right")
        axes.set_xlabel(title)
    all_axes[0].set_ylabel(f"Difference in {study.loss_name}")
    figure.align_xlabels()
    figure.suptitle("Exploratory", fontsize=10)
    return with_legend(figure, [base, *arms])


def loss_gain(study: Comparison) -> Figure | None:
    """The search for each arm's gain, at one learning rate. A dotted line marks the gain that was chosen."""
    if not (arms := [arm for arm in few_arms(study) if arm.gain_search.losses]):
        return None
    metric = study.record.metric.for_tuning
    name, sign = "Validation loss" if metric.is_loss else metric.name, -1 if metric.higher_is_better else 1
    figure, axes = canvas(xlabel="Gain", ylabel=name, xscale="log")
    for arm in arms:
        gains, losses = np.array(sorted(arm.gain_search.losses.items())).T
        axes.plot(gains, sign * losses, **arm_style(arm), linewidth=1.2)
        axes.axvline(arm.config.ffn.gain, color=arm_style(arm)["color"], linewidth=0.8, linestyle=":")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_locator(NullLocator())
    return with_legend(figure, arms)


def loss_option(study: Comparison) -> Figure | None:
    """The search over each option of study.tune: at each value, the best result of the learning rates tried."""
    searches = [(arm, *search) for arm in study.featured if study.is_ours for search in arm.option_search.items()]
    if not (keys := list(dict.fromkeys(key for _, key, _ in searches))):
        return None
    metric = study.record.metric.for_tuning
    figure, all_axes = panels(len(keys), height=3.2, sharey=True)
    for axes, key in zip(all_axes, keys):
        ours = [(arm, by_value) for arm, searched, by_value in searches if searched == key]
        tried: set[Any] = {value for _, by_value in ours for value in by_value}
        values = sorted(tried, key=lambda value: (isinstance(value, str), value))
        for arm, by_value in ours:
            results = [[measured(trial.folder, metric, "val") for trial in by_value.get(at, [])] for at in values]
            best = max if metric.higher_is_better else min
            curve = [best((one for one in found if one is not None), default=math.nan) for found in results]
            axes.plot(curve, **arm_style(arm), linewidth=1.2)
        axes.set_xticks(range(len(values)), map(str, values))
        axes.set_xlabel(key)
    all_axes[0].set_ylabel("Validation loss" if metric.is_loss else metric.name)
    return with_legend(figure, list({arm.name: arm for arm, _, _ in searches}.values()))


def _swept_numbers(study: Comparison) -> Iterator[tuple[str, dict[str, float]]]:
    """Each key that was swept over numbers on the same held-out tokens, with each arm's value."""
    for key in study.record.swept.get(study.baseline.name, {}):
        with suppress(ValueError, ZeroDivisionError):
            numbers = {arm.name: float(Fraction(str(study.record.swept[arm.name].get(key)))) for arm in study.arms}
            if len({numbers[arm.name] for arm in study.in_cell(study.baseline.cell)}) > 1:
                yield key, numbers


def loss_swept(study: Comparison) -> Figure | None:
    """The final loss against each number that was swept. A line joins the runs that differ in nothing else."""
    swept = study.record.swept
    if not (numbers := dict(_swept_numbers(study))):
        return None
    figure, all_axes = panels(len(numbers), height=3.6, width=WIDTH * min(len(numbers), 2) ** 0.7, sharey=True)
    for axes, (key, at) in zip(all_axes, numbers.items()):
        lines = defaultdict(list)
        for arm in study.arms:
            others = [f"{other}={value}" for other, value in swept[arm.name].items() if other != key]
            lines[" ".join(others).removeprefix("ffn=")].append((at[arm.name], study.final_loss(arm)[0] or math.nan))
        for index, (label, points) in enumerate(lines.items()):
            style = arm_style(replace(study.baseline, index=index, cell_index=0), markersize=5)
            axes.plot(*zip(*sorted(points)), **style, linewidth=1.2, label=shorten(label))
        ticks = sorted(set(at.values()))
        axes.set(xlabel=key, xscale="log" if ticks[-1] >= 8 * ticks[0] > 0 else "linear")
        axes.xaxis.set_major_formatter("{x:.3g}")
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set_xticks(ticks[:: math.ceil(len(ticks) / 6)])
        if 1 < len(lines) <= len(COLOURS):
            axes.legend(frameon=False, fontsize=8)
    all_axes[0].set_ylabel(study.loss_name.capitalize())
    return figure


def _last_probes(arm: StoredArm, key: str) -> list[float]:
    """Returns the last probe of each seed, as a mean over layers."""
    last = [[row for row in trial.folder.probes if row["step"] == trial.result.steps] for trial in arm.finished]
    return [float(np.nanmean(values)) for rows in last if np.isfinite(values := column(rows, key)).any()]


def probes(study: Comparison) -> Figure | None:
    """FFN probes at the last evaluation, averaged over layers. Small marks are single seeds."""
    arms = study.featured
    # The last update is as small as the schedule makes it, which says nothing about the variant.
    found = {key: [_last_probes(arm, key) for arm in arms] for key in PROBES if key != "update_ratio"}
    least = {key: NEGLIGIBLE if key in SHARES else 0 for key in found}
    found = {key: by_arm for key, by_arm in found.items() if max(sum(by_arm, []), default=0) > least[key]}
    if not found:
        return None
    figure, all_axes = panels(len(found), height=0.8 + 0.2 * len(arms), sharey=True, width=1.4 * WIDTH)
    for axes, (key, by_arm) in zip(all_axes, found.items()):
        for y, (arm, seeds) in enumerate(zip(arms, by_arm)):
            if seeds:
                axes.plot(seeds, [y] * len(seeds), "|", color=arm_style(arm)["color"], markersize=9, clip_on=False)
                axes.plot(np.mean(seeds), y, **arm_style(arm, linestyle=""), clip_on=False)
        axes.set(xlim=(0, 1.08 * max(sum(by_arm, []))), ylim=(len(arms) - 0.4, -0.6))
        axes.set_title(PROBES[key], fontsize=10)
        axes.set_yticks(range(len(arms)), [shorten(arm.name) for arm in arms])
        axes.xaxis.set_major_locator(MaxNLocator(3))
    return figure
