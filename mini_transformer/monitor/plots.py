"""The pictures of one run or one curve."""

import io
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mini_transformer.console import amount
from mini_transformer.monitor.events import Curve, column
from mini_transformer.storage.files import write_atomic
from mini_transformer.storage.folder import RunFolder
from mini_transformer.storage.records import Probe, Result

BLUE, GREY = "#0072B2", "#999999"
STRETCHES = 5000
MARKS = {
    "spike": ("#D55E00", "^"),
    "outlier": ("#E69F00", "."),
    "plateau": ("#009E73", "s"),
    "rise": ("#882255", "v"),
    "overfit": ("#CC79A7", "D"),
    "diverged": ("#000000", "X"),
    "skipped": ("#56B4E9", "|"),
}
PROBES = {
    "dead_units": "Dead units",
    "sparsity": "Values near zero",
    "gate_saturation": "Gate saturation",
    "max_activation": "Largest activation",
    "output_ratio": "Output RMS / stream RMS",
    "grad_norm": "Gradient norm",
    "update_ratio": "Update / weight",
    "expert_load": "Busiest expert's load",
}
SHARES = ("dead_units", "sparsity", "gate_saturation")


def save_figure(figure: Figure, path: Path) -> None:
    """Saves in the format that the suffix names, and otherwise as a PNG."""
    buffer, kind = io.BytesIO(), path.suffix.lower()[1:]
    if kind in ("pdf", "svg", "eps", "jpg", "jpeg"):
        figure.savefig(buffer, format=kind, dpi=100)
    else:
        figure.savefig(buffer, format="png", dpi=100, pil_kwargs={"compress_level": 3})
    write_atomic(path, buffer.getvalue())


def _envelope(steps: np.ndarray, loss: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A long curve as the lowest and highest loss of each stretch, which looks the same."""
    if len(steps) <= 4 * STRETCHES:
        return steps, loss
    starts = np.linspace(0, len(steps), STRETCHES, endpoint=False).astype(int)
    lowest, highest = np.fmin.reduceat(loss, starts), np.fmax.reduceat(loss, starts)
    return steps[starts].repeat(2), np.stack([lowest, highest], 1).ravel()


def _draw_loss(axes: Axes, curve: Curve) -> None:
    steps, loss, events = curve.steps, curve.loss, curve.events
    axes.plot(*_envelope(steps, loss), color=BLUE, linewidth=0.6, label="training")
    if curve.val_steps.size:
        axes.plot(curve.val_steps, curve.val_loss, "o-", color="black", markersize=3, linewidth=1, label="validation")
    finite = np.isfinite(loss)
    for kind, (colour, marker) in MARKS.items():
        if (found := [event for event in events if event["kind"] == kind]) and finite.any():
            at = np.array([event.get("peak_step", event["step"]) for event in found])
            heights = np.interp(at, steps[finite], loss[finite])
            axes.plot(at, heights, marker, color=colour, label=f"{kind} ({len(found)})")
        if kind in ("spike", "plateau", "rise", "overfit"):
            for event in found:
                axes.axvspan(event["step"], event["end_step"] or steps[-1], color=colour, alpha=0.15, linewidth=0)
    if finite.any() and loss[finite].max() > 20 * loss[finite].min() > 0:
        axes.set_yscale("log")
    axes.set(xlabel="Step", title="Loss")
    axes.legend(frameon=False, loc="upper right")


def draw_curve(curve: Curve, path: Path) -> None:
    figure = Figure((11, 4.5), layout="constrained")
    _draw_loss(figure.subplots(), curve)
    save_figure(figure, path)


def draw_run(folder: RunFolder, result: Result) -> None:
    rows, figure, config = folder.metrics, Figure((13, 4.3)), folder.config
    title = (
        f"FFN {config.ffn.label}, of width {result.ffn_hidden}, in a GPT of {amount(result.params['total'])} parameters"
    )
    figure.suptitle(title, parse_math=False, wrap=True)
    spacing = {"left": 0.04, "right": 0.98, "bottom": 0.12, "top": 0.85, "wspace": 0.33}
    loss, norm, shares = figure.subplots(1, 3, width_ratios=[5, 3, 2], gridspec_kw=spacing)
    _draw_loss(loss, Curve.of_run(folder))
    norm.plot(column(rows, "step"), column(rows, "grad_norm"), color=BLUE, linewidth=0.6)
    norm.set(xlabel="Step", title="Gradient norm", ylim=(0, None))
    parts = {"embedding": "Embedding", "attention": "Attention", "ffn": "FFN", "norm": "Norms"}
    percent = [100 * result["params"][part] / result["params"]["total"] for part in parts]
    shares.bar_label(
        shares.barh(list(parts.values()), percent, color=[GREY, GREY, BLUE, GREY]), fmt="%.1f%%", padding=2
    )
    shares.set(title="Share of parameters", xlim=(0, 1.35 * max(percent)), xticks=[], ylim=(3.6, -0.6))
    save_figure(figure, folder.path / "curves.png")
    if probes := folder.probes:
        draw_probes(probes, folder.path / "probes.png")


def draw_probes(probes: Sequence[Probe], path: Path) -> None:
    """A panel for each probe that has values, with a line for each layer."""
    keys = [key for key in PROBES if np.isfinite(column(probes, key)).any()]
    layers, columns = max(row["layer"] for row in probes) + 1, 4
    figure = Figure((13, 5.5))
    figure.subplots_adjust(left=0.05, right=0.93, bottom=0.09, top=0.94, hspace=0.45, wspace=0.32)
    for number, key in enumerate(keys, 1):
        axes = figure.add_subplot(math.ceil(len(keys) / columns), columns, number, title=PROBES[key])
        if number > len(keys) - columns:
            axes.set_xlabel("Step")
        axes.xaxis.set_major_locator(MaxNLocator(3, integer=True, min_n_ticks=1))
        axes.yaxis.set_major_locator(MaxNLocator(3))
        for layer in range(layers):
            rows = [row for row in probes if row["layer"] == layer]
            colour = colormaps["viridis"](0.9 * layer / max(layers - 1, 1))
            axes.plot(column(rows, "step"), column(rows, key), ".-", color=colour, linewidth=1, clip_on=False)
        axes.set_ylim(bottom=0)
        if key in SHARES:
            axes.set_ylim(top=np.clip(1.05 * np.nanmax(column(probes, key)), 0.01, 1))
            axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    if keys:
        figure.legend(axes.lines, map(str, range(layers)), title="Layer", loc="center right", frameon=False)
    save_figure(figure, path)
