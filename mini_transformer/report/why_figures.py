"""The figures that say why an arm won or lost."""

import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mini_transformer.analysis.comparison import Comparison
from mini_transformer.analysis.explanations import gaps_by_token
from mini_transformer.analysis.outcomes import StoredArm, measured
from mini_transformer.diagnostics.curve import column
from mini_transformer.diagnostics.plots import PROBES
from mini_transformer.report.canvas import WIDTH, arm_style, few_arms, panels, shorten, with_legend, wrap

BY_TOKEN = {"frequency": "How common the target is", "position": "Its position"}
SHARES = ("dead_units", "sparsity", "gate_saturation")
NEGLIGIBLE = 0.005  # of a share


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


def _last_probes(arm: StoredArm, key: str) -> list[float]:
    """For each seed, the mean over layers."""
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
