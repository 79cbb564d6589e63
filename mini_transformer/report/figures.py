"""The figures of a comparison. An arm has one colour, marker and dash in all of them."""

import textwrap
from collections.abc import Callable
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator, NullLocator, PercentFormatter

from mini_transformer.analysis.comparison import Arm, Comparison, Trial
from mini_transformer.diagnostics.plots import PROBES, column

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
WIDTH, POINTS = 5.6, 60
LABEL_WIDTH = 20  # characters


def look(arm: Arm, **changes: Any) -> dict[str, Any]:
    colour, marker = COLOURS[arm.index % len(COLOURS)], MARKERS[arm.index % len(MARKERS)]
    dash = DASHES[arm.index // 7 % len(DASHES)]
    return {"color": colour, "marker": marker, "linestyle": dash, "markersize": 4, **changes}


def _canvas(height: float = 3.4, **labels: Any) -> tuple[Figure, Axes]:
    figure = Figure((WIDTH, height), layout="constrained")
    return figure, figure.add_subplot(**labels)


def _labels(study: Comparison) -> tuple[list[str], list[int]]:
    """The arms' names, wrapped so that a long one leaves room for the plot, and how many lines each takes."""
    wrapped = [textwrap.wrap(arm.name, LABEL_WIDTH) for arm in study.arms]
    return ["\n".join(lines) for lines in wrapped], [len(lines) for lines in wrapped]


def _with_legend(figure: Figure, study: Comparison) -> Figure:
    names, lines = _labels(study)
    columns = min(52 // (6 + min(max(map(len, names)), LABEL_WIDTH)), 4)
    tallest = max(part.sum() for part in np.array_split(lines, columns))
    figure.set_figheight(figure.get_figheight() + 0.22 * tallest)
    handles = [Line2D([], [], **look(arm)) for arm in study.arms]
    figure.legend(handles, names, loc="outside lower center", ncols=columns, frameon=False)
    return figure


def _by_arm(study: Comparison, xlabel: str) -> tuple[Figure, Axes]:
    names, lines = _labels(study)
    row = max(0.32, 0.1 * sum(sorted(lines)[-2:]))  # inches: the two tallest names may be neighbours
    figure, axes = _canvas(1.0 + row * len(names), xlabel=xlabel, ylim=(len(names) - 0.4, -0.6))
    axes.set_yticks(range(len(names)), names)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    return figure, axes


def _losses(trials: list[Trial]) -> np.ndarray:
    """The training loss, (runs, steps)."""
    return np.array([column(trial.metrics, "loss") for trial in trials])


def _binned(values: np.ndarray) -> np.ndarray:
    return np.array([part.mean() for part in np.array_split(values, min(POINTS, len(values)))])


def forest(study: Comparison) -> Figure:
    """Each arm's difference from the baseline with its 95% interval. Small marks are single seeds; a hollow mark has
    no verdict of better or worse."""
    figure, axes = _by_arm(study, f"Difference in {study.loss_name} (lower is better)")
    axes.axvline(0, color="#777777", linewidth=0.8)
    key = f"{study.split}_loss"
    base = {trial.seed: trial.result[key] for trial in study.baseline.finished}
    for y, (arm, row) in enumerate(zip(study.arms, study.results)):
        style = look(arm, linestyle="", markersize=7)
        if row["ci_low"] is not None:
            axes.plot([row["ci_low"], row["ci_high"]], [y, y], color=style["color"], linewidth=2)
        if row["diff"] is not None:
            gaps = [trial.result[key] - base[trial.seed] for trial in arm.finished if trial.seed in base]
            axes.plot(gaps, [y + 0.27] * len(gaps), "|", color=style["color"], markersize=4)
        if row["diff"] is not None or arm is study.baseline:
            filled = row["verdict"] in ("better", "worse", "baseline")
            axes.plot(row["diff"] or 0, y, **style, markerfacecolor=style["color"] if filled else "white")
    verdicts = [row["verdict"] + f", {row['diverged']} diverged" * bool(row["diverged"]) for row in study.results]
    right = axes.secondary_yaxis("right")
    right.set_yticks(range(len(verdicts)), verdicts)
    right.tick_params(length=0)
    right.spines["right"].set_visible(False)
    return figure


def _loss_against(study: Comparison, xlabel: str, x_of: Callable[[Trial], np.ndarray]) -> Figure | None:
    figure, axes = _canvas(xlabel=xlabel, ylabel="Training loss")
    lows, highs = [], []
    for arm in study.arms:
        if arm.finished:
            x, y = _binned(np.mean([x_of(t) for t in arm.finished], 0)), _binned(_losses(arm.finished).mean(0))
            axes.plot(x, y, **look(arm), markevery=[-1], linewidth=1.2)
            lows.append(y.min())
            highs.append(y[len(y) // 8 :].max())  # the first steps would flatten the rest
    if not lows:
        return None
    margin = 0.05 * (max(highs) - min(lows)) + 1e-3
    axes.set_ylim(min(lows) - margin, max(highs) + margin)
    if axes.get_xlim()[1] > 1000:  # else half a second would read 500m
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return _with_legend(figure, study)


def loss_tokens(study: Comparison) -> Figure | None:
    """Training loss against tokens: the mean over finished seeds, averaged over neighbouring steps."""
    return _loss_against(study, "Tokens", lambda trial: column(trial.metrics, "tokens"))


def loss_flops(study: Comparison) -> Figure | None:
    """The same against training FLOPs, taken as three times the forward pass."""
    return _loss_against(study, "FLOPs", lambda t: 3 * t.result["flops"]["total"] * column(t.metrics, "tokens"))


def loss_time(study: Comparison) -> Figure | None:
    """The same against time in training steps. Runs that share a machine slow one another."""
    return _loss_against(study, "Seconds", lambda trial: column(trial.metrics, "step_seconds").cumsum())


def loss_lr(study: Comparison) -> Figure | None:
    """The search for each arm's learning rate. A ring marks a run with a spike, a cross on top one that diverged."""
    if not (lrs := study.lrs_tried):
        return None
    figure, axes = _canvas(xlabel="Learning rate", ylabel="Validation loss", xscale="log")
    for arm in study.arms:
        trials = sorted(arm.stage("tune"), key=lambda trial: trial.lr)
        axes.plot([t.lr for t in trials], column([t.result for t in trials], "val_loss"), **look(arm), linewidth=1.2)
        for trial in trials:
            mark = {"color": look(arm)["color"], "markerfacecolor": "none", "clip_on": False}
            if trial.status == "diverged":
                axes.plot(trial.lr, 1 - 0.025 * (arm.index % 12), "x", transform=axes.get_xaxis_transform(), **mark)
            elif trial.result["events"]["spike"]:
                axes.plot(trial.lr, trial.result["val_loss"], "o", markersize=10, **mark)
    shown = lrs[:: -(-len(lrs) // 7)]
    axes.set_xticks(shown, [f"{lr:g}" for lr in shown])
    axes.set_xlim(lrs[0] / 1.2, lrs[-1] * 1.2)
    axes.xaxis.set_minor_locator(NullLocator())
    return _with_legend(figure, study)


def paired_curves(study: Comparison) -> Figure | None:
    """Training loss minus the baseline's on the very same batches, so that the noise of the batches cancels."""
    figure, axes = _canvas(xlabel="Step", ylabel="Difference in training loss")
    axes.axhline(0, color=look(study.baseline)["color"], linewidth=1.2)
    base = {trial.seed: trial for trial in study.baseline.finished}

    def batches(arm: Arm) -> object:
        train = arm.config.train
        return train.steps, train.batch_size, arm.config.model.context, arm.example.result["data"]["fingerprint"]

    for arm in study.arms:
        trials = [trial for trial in arm.finished if trial.seed in base]
        if trials and arm is not study.baseline and batches(arm) == batches(study.baseline):
            gaps = (_losses(trials) - _losses([base[trial.seed] for trial in trials])).mean(0)
            axes.plot(_binned(np.arange(1, len(gaps) + 1)), _binned(gaps), **look(arm), markevery=[-1], linewidth=1.2)
    return _with_legend(figure, study) if len(axes.lines) > 1 else None


def parameter_share(study: Comparison) -> Figure:
    """Where the parameters are: the FFN in colour, attention and norms in grey, embeddings in light grey."""
    figure, axes = _by_arm(study, "Parameters")
    for y, arm in enumerate(study.arms):
        result = arm.example.result
        for part, colour in ("total", "#E4E4E4"), ("non_embedding", "#B4B4B4"), ("ffn", look(arm)["color"]):
            axes.barh(y, result["params"][part], 0.7, color=colour)
        axes.text(result["params"]["total"], y, f" FFN {result['ffn_share']:.1%}", va="center")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.margins(x=0.25)
    return figure


def loss_share(study: Comparison) -> Figure | None:
    """Loss against the FFN's share of the non-embedding parameters, with one standard deviation over seeds."""
    rows = [(arm, row) for arm, row in zip(study.arms, study.results) if row["n"]]
    if len({round(row["ffn_share_non_embedding"] * 20) for _, row in rows}) < 3:
        return None
    figure, axes = _canvas(xlabel="FFN share of non-embedding parameters", ylabel=study.loss_name.capitalize())
    for arm, row in rows:
        axes.errorbar(row["ffn_share_non_embedding"], row["loss_mean"], row["loss_sd"], **look(arm, markersize=6))
    axes.xaxis.set_major_formatter(PercentFormatter(1, 0))
    return _with_legend(figure, study)


def probes(study: Comparison) -> Figure | None:
    """FFN probes by layer at the last evaluation, averaged over seeds."""
    last = {
        arm.name: [row for trial in arm.finished for row in trial.folder.probes if row["step"] == trial.result["steps"]]
        for arm in study.arms
    }
    # The last update is as small as the schedule makes it, which says nothing about the variant.
    keys = [
        key for key in PROBES if key != "update_ratio" and any(np.isfinite(column(r, key)).any() for r in last.values())
    ]
    if not keys:
        return None
    figure = Figure((WIDTH, 1.7 * -(-len(keys) // 2)), layout="constrained")
    for cell, key in enumerate(keys, 1):
        axes = figure.add_subplot(-(-len(keys) // 2), 2, cell, title=PROBES[key])
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.set_xlabel("Layer" * (cell > len(keys) - 2))
        for arm in study.arms:
            layers, values = column(last[arm.name], "layer"), column(last[arm.name], key)
            axes.plot(
                np.unique(layers), [values[layers == i].mean() for i in np.unique(layers)], **look(arm), linewidth=1
            )
    return _with_legend(figure, study)


FIGURES = (forest, loss_tokens, loss_flops, loss_time, loss_lr, paired_curves, parameter_share, loss_share, probes)
CAPTIONS = {draw.__name__: " ".join((draw.__doc__ or "").split()) for draw in FIGURES}


def draw_all(study: Comparison) -> dict[str, Figure]:
    """By name, the figures that this comparison has the data for."""
    with matplotlib.rc_context(STYLE):
        return {draw.__name__: figure for draw in FIGURES if (figure := draw(study))}
