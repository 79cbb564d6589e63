"""The figures of a comparison, and the page that shows them."""

import base64
import io
from collections.abc import Callable
from pathlib import Path

import jinja2
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullLocator, PercentFormatter

from mini_transformer.monitor.events import column
from mini_transformer.report import prose, tables
from mini_transformer.report.arms import StoredArm, Trial
from mini_transformer.report.canvas import (
    MOST_LINES,
    POINTS,
    STYLE,
    IntervalBar,
    arm_style,
    by_arm,
    canvas,
    draw_intervals,
    few_arms,
    with_legend,
)
from mini_transformer.report.detail_figures import (
    activations,
    checks,
    gap_by_cell,
    gap_by_token,
    ladder_loss,
    ladder_multiplier,
    loss_gain,
    loss_option,
    loss_swept,
    probes,
)
from mini_transformer.report.load import Comparison
from mini_transformer.report.methods import methods
from mini_transformer.stats.verdicts import DECIDED
from mini_transformer.study.records import measured

SAME_COST = 1.02  # within this factor, loss against FLOPs would repeat loss against tokens


def _losses(trials: list[Trial]) -> np.ndarray:
    """The training loss, (runs, steps)."""
    return np.array([column(trial.metrics, "loss") for trial in trials])


def _binned(values: np.ndarray) -> np.ndarray:
    return np.array([part.mean() for part in np.array_split(values, min(POINTS, len(values)))])


def _draw_seeds(axes: Axes, arm: StoredArm, x: np.ndarray, by_seed: np.ndarray) -> np.ndarray:
    """The mean of (seeds, steps) as a line, with one standard deviation over seeds as a band. Returns the line."""
    curves = np.array([_binned(curve) for curve in by_seed])
    mean = curves.mean(0)
    axes.plot(x, mean, **arm_style(arm), markevery=[-1], linewidth=1.2)
    if len(curves) > 1:
        sd = curves.std(0, ddof=1)
        axes.fill_between(x, mean - sd, mean + sd, color=arm_style(arm)["color"], alpha=0.15, linewidth=0)
    return mean


def forest(study: Comparison) -> Figure:
    """Each arm's difference from the baseline, best first. The 95% intervals hold together, so one excludes zero
    exactly when its arm differs. Small marks are single seeds, a hollow mark is an arm that is inconclusive or has no
    verdict, and a grey band is the margin."""
    arms, metric = study.best_first, study.record.metric
    direction = "higher" if metric.higher_is_better else "lower"
    figure, axes = by_arm(arms, f"Difference in {study.metric_name} ({direction} is better)")
    axes.axvline(0, color="#777777", linewidth=0.8)
    if margin := study.record.margin:
        axes.axvspan(-margin, margin, color="#EEEEEE", linewidth=0)
    intervals = []
    for y, arm in enumerate(arms):
        found, style = arm.difference, arm_style(arm, linestyle="", markersize=7)
        intervals.append(IntervalBar(y, found.low, found.high, style["color"]))
        if found.diff is not None:
            stage = "replicate" if found.first else "confirm"
            ours, base = arm.values(metric, stage), study.baselines[arm.cell].values(metric, stage)
            gaps = np.array(list(ours.values()), float) - np.array([base.get(seed) for seed in ours], float)
            axes.plot(gaps, [y + 0.27] * len(gaps), "|", color=style["color"], markersize=4)
        if found.diff is not None or found.verdict == "baseline":
            filled = found.verdict in (*DECIDED, "baseline")
            axes.plot(found.diff or 0, y, **style, markerfacecolor=style["color"] if filled else "white", zorder=3)
    draw_intervals(axes, intervals, upright=False)
    lost = [f", {arm.row['diverged']} diverged" if arm.row["diverged"] else "" for arm in arms]
    verdicts = [arm.difference.verdict + suffix for arm, suffix in zip(arms, lost)]
    right = axes.secondary_yaxis("right")
    right.set_yticks(range(len(verdicts)), verdicts)
    right.tick_params(length=0)
    right.spines["right"].set_visible(False)
    return figure


def _loss_against(study: Comparison, xlabel: str, per_token: Callable[[StoredArm], float]) -> Figure | None:
    figure, axes = canvas(xlabel=xlabel, ylabel="Training loss")
    lows, highs = [], []
    for arm in few_arms(study):
        if arm.finished:
            x = per_token(arm) * column(arm.finished[0].metrics, "tokens")
            y = _draw_seeds(axes, arm, _binned(x), _losses(arm.finished))
            lows.append(y.min())
            highs.append(y[len(y) // 8 :].max())  # the first steps would flatten the rest
    if not lows:
        return None
    margin = 0.05 * (max(highs) - min(lows)) + 1e-3
    axes.set_ylim(min(lows) - margin, max(highs) + margin)
    if axes.get_xlim()[1] > 1000:  # else half a second would read 500m
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return with_legend(figure, few_arms(study))


def loss_tokens(study: Comparison) -> Figure | None:
    """Training loss against tokens: the mean over seeds, smoothed. A band is one standard deviation over seeds."""
    return _loss_against(study, "Tokens", lambda arm: 1)


def loss_flops(study: Comparison) -> Figure | None:
    """The same against training FLOPs, taken as three times the forward pass."""
    costs = [arm.flops_per_token for arm in few_arms(study)]
    if max(costs) < SAME_COST * min(costs):
        return None
    return _loss_against(study, "FLOPs", lambda arm: 3 * arm.flops_per_token)


def loss_time(study: Comparison) -> Figure | None:
    """The same against time, at the speed of each arm's fastest steps."""
    return _loss_against(study, "Seconds", lambda arm: 1 / arm.speed)


def loss_lr(study: Comparison) -> Figure | None:
    """The search for each arm's learning rate. A ring marks a run with a spike, a cross on top one that diverged."""
    if len(lrs := sorted({trial.lr for arm in few_arms(study) for trial in arm.lr_search})) < 2:
        return None
    metric = study.record.metric.for_tuning
    name = "Validation loss" if study.is_ours and metric.is_loss else study.metric_name
    figure, axes = canvas(xlabel="Learning rate", ylabel=name, xscale="log")
    for arm in few_arms(study):
        trials = arm.lr_search
        values = np.array([measured(trial.folder, metric, "val") for trial in trials], float)
        axes.plot([trial.lr for trial in trials], values, **arm_style(arm), linewidth=1.2)
        for trial, value in zip(trials, values):
            mark = {"color": arm_style(arm)["color"], "markerfacecolor": "none", "clip_on": False}
            if trial.status != "finished":
                axes.plot(trial.lr, 1 - 0.025 * (arm.index % 12), "x", transform=axes.get_xaxis_transform(), **mark)
            elif trial.result.events.get("spike"):
                axes.plot(trial.lr, value, "o", markersize=10, **mark)
    shown = [float(f"{lr:.2g}") for lr in np.geomspace(lrs[0], lrs[-1], 6)] if len(lrs) > 6 else lrs
    axes.set_xticks(shown, [f"{lr:g}" for lr in shown])
    axes.set_xlim(lrs[0] / 1.2, lrs[-1] * 1.2)
    axes.xaxis.set_minor_locator(NullLocator())
    return with_legend(figure, few_arms(study))


def paired_curves(study: Comparison) -> Figure | None:
    """Training loss minus the baseline's on the very same batches, so that the noise of the batches cancels."""
    figure, axes = canvas(xlabel="Step", ylabel="Difference in training loss")
    axes.axhline(0, color=arm_style(study.baseline)["color"], linewidth=1.2)

    def batches(arm: StoredArm) -> object:
        train = arm.config.train
        return train.steps, train.batch_size, arm.config.model.context, arm.example.result["data"]["fingerprint"]

    for arm in few_arms(study):
        baseline = study.baselines[arm.cell]
        base = {trial.seed: trial for trial in baseline.finished}
        trials = [trial for trial in arm.finished if trial.seed in base]
        if trials and arm is not baseline and batches(arm) == batches(baseline):
            gaps = _losses(trials) - _losses([base[trial.seed] for trial in trials])
            _draw_seeds(axes, arm, _binned(np.arange(1, gaps.shape[1] + 1)), gaps)
    return with_legend(figure, few_arms(study)) if len(axes.lines) > 1 else None


def parameter_share(study: Comparison) -> Figure:
    """Where the parameters are: the FFN in colour, attention and norms in grey, embeddings in light grey."""
    figure, axes = by_arm(study.featured, "Parameters")
    for y, arm in enumerate(study.featured):
        result = arm.example.result
        for part, colour in ("total", "#E4E4E4"), ("non_embedding", "#B4B4B4"), ("ffn", arm_style(arm)["color"]):
            axes.barh(y, result["params"][part], 0.7, color=colour)
        axes.text(result["params"]["total"], y, f" FFN {result['ffn_share']:.1%}", va="center")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.margins(x=0.25)
    return figure


def loss_share(study: Comparison) -> Figure | None:
    """Loss against the FFN's share of the non-embedding parameters, with one standard deviation over seeds."""
    rows = [(arm, arm.row) for arm in study.arms if arm.finished]
    if len(study.baselines) > 1 or len({round(row["ffn_share_non_embedding"] * 20) for _, row in rows}) < 3:
        return None
    figure, axes = canvas(xlabel="FFN share of non-embedding parameters", ylabel=study.loss_name.capitalize())
    for arm, row in rows:
        axes.errorbar(row["ffn_share_non_embedding"], row["loss_mean"], row["loss_sd"], **arm_style(arm, markersize=6))
    axes.xaxis.set_major_formatter(PercentFormatter(1, 0))
    return with_legend(figure, study.arms)


FIGURES = (
    *(forest, gap_by_cell, ladder_loss, ladder_multiplier, checks, activations, gap_by_token, loss_option),
    *(loss_tokens, loss_flops, loss_time, loss_lr, loss_gain, paired_curves, parameter_share, loss_share, probes),
    loss_swept,
)
ON_TEST_LOSS = (forest, gap_by_cell, loss_share)  # a ranking is on validation loss
CAPTIONS = {draw.__name__: " ".join((draw.__doc__ or "").split()) for draw in FIGURES}


def draw_all(study: Comparison) -> dict[str, Figure]:
    """Draws every figure that this comparison has the data for, and returns them by name."""
    with matplotlib.rc_context(STYLE):
        possible = FIGURES if study.is_ours else (forest, loss_lr)
        wanted = [draw for draw in possible if not (study.is_ranking and draw in ON_TEST_LOSS)]
        return {draw.__name__: figure for draw in wanted if (figure := draw(study))}


def page_files(study: Comparison, repeat: str | None) -> dict[str, bytes]:
    """`repeat` is the command that repeats the study."""
    files, images = {}, {}
    for name, figure in draw_all(study).items():
        files[f"figures/{name}.pdf"] = _render(figure, "pdf")
        figure.set_layout_engine("none")  # it is laid out now
        files[f"figures/{name}.png"] = _render(figure, "png")
        images[name] = base64.b64encode(_render(figure, "svg")).decode()
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    page = templates.get_template("page.html").render(
        study=study,
        prose=prose,
        methods=methods,
        tables=tables,
        images=images,
        repeat=repeat,
        most_lines=MOST_LINES,
        captions=CAPTIONS,
        colours={name: arm_style(arm)["color"] for arm in study.arms for name in (arm.name, arm.label)},
    )
    return files | {"report.html": page.encode()}


def _render(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    with matplotlib.rc_context(STYLE):
        figure.savefig(buffer, format=kind, dpi=150 if kind == "png" else "figure")
    return buffer.getvalue()
