"""What a run leaves behind when it ends, and how that is told."""

import platform
from collections import Counter
from dataclasses import asdict
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from mini_transformer import __version__
from mini_transformer.console import say
from mini_transformer.diagnostics.monitor import spike_score
from mini_transformer.fairness.accounting import Sizes
from mini_transformer.fairness.treatment import treatment
from mini_transformer.formats import FORMAT
from mini_transformer.run.load import load_model, some_logits
from mini_transformer.source import trainer_hash
from mini_transformer.storage.files import to_json, write_atomic
from mini_transformer.storage.folder import DETAILS, LOGITS
from mini_transformer.storage.records import Result
from mini_transformer.training import checkpoint
from mini_transformer.training.loop import Loop
from mini_transformer.training.parallel import alone

ALWAYS_SHOWN = ("spike", "outlier", "plateau")


class Ending(NamedTuple):
    status: str
    test_loss: float | None = None
    reason: str | None = None  # why it was refused
    mixes_positions: bool | None = None  # measured on the final weights


def write_result(loop: Loop, sizes: Sizes, ending: Ending, plots: bool) -> Result:
    """Writes the model, the plots and result.json. That comes last, since it marks the folder as complete."""
    config, hardware, folder, watcher = loop.config, loop.hardware, loop.folder, loop.watcher
    status, test_loss, reason, mixes_positions = ending
    metrics, events = folder.metrics, loop.monitor.events
    val_losses = [row["val_loss"] for row in metrics if row.get("val_loss") is not None]
    val_loss = val_losses[-1] if status == "finished" else None
    seconds = sum(row["step_seconds"] for row in metrics)
    steady = metrics[len(metrics) // 10 :]  # past compilation and warm-up
    speed = len(steady) * config.tokens_per_step / sum(row["step_seconds"] for row in steady)
    counts = Counter(event["kind"] for event in events)
    result = Result(
        {
            "format": FORMAT,
            "status": status,
            "steps": loop.step,
            "tokens": loop.step * config.tokens_per_step,
            "val_loss": val_loss,
            "val_bpb": watcher.bits_per_byte("val", val_loss),
            "test_loss": test_loss,
            "test_bpb": watcher.bits_per_byte("test", test_loss),
            "best_val_loss": min(val_losses, default=None),
            **asdict(sizes),
            "data": watcher.describe(),
            "ffn_treatment": asdict(treatment(loop.trainer.model, watcher.notes)),
            "mixes_positions": mixes_positions,
            "tokens_per_second": speed,
            "train_seconds": seconds,
            "diagnostics_seconds": loop.watch_seconds,
            "mfu": hardware.mfu(3 * sizes.flops["total"] * speed),
            "peak_memory_bytes": hardware.peak_memory(),
            "events": {kind: counts[kind] for kind in loop.monitor.kinds},
            "spike_score": {
                "loss": spike_score([row["loss"] for row in metrics]),
                "grad_norm": spike_score([row["grad_norm"] for row in metrics]),
            },
            "remedies": {key: getattr(config.optim, key) for key in ("skip_spikes", "adaptive_clip", "z_loss")},
            "hardware": hardware.describe(),
            "precision": hardware.precision,
            "compiled": hardware.compiled,
            "cuda_graph": loop.trainer.replay is not None,
            "deterministic": hardware.deterministic,
            "reuse": "same_code" if len(folder.code_hashes) == 1 else "any_code",
            "versions": _versions(),
        }
    )
    if reason:
        result |= {"reason": reason, "best_val_loss": None}
    loop.log_events()
    if status == "finished":
        model = loop.trainer.model
        checkpoint.save(folder.path / "model.safetensors", model.tensors(), loop.python_state() or None)
        with alone():
            loaded = load_model(folder, model.shape.vocab_size, model.variants)
        folder.write_record(LOGITS, {"logits": some_logits(loaded)})
        if config.train.diagnostics:
            folder.write_record(DETAILS, dict(watcher.details()))
    if plots and status != "interrupted":
        from mini_transformer.diagnostics.plots import draw_run

        draw_run(folder, result)
    write_atomic(folder.path / "result.json", to_json(result, 2))
    if status != "interrupted":
        folder.forget_replaced()
        trouble = loop.monitor.trouble_from if status == "diverged" else None
        checkpoint.prune(folder, loop.step, 1 if trouble is None else 0, trouble)
    return result


@cache
def _versions() -> dict[str, Any]:
    return {
        "mini_transformer": __version__,
        "code": trainer_hash(),
        "python": platform.python_version(),
        **{name: version(name) for name in ("torch", "tokenizers", "numpy")},
    }


def show_result(result: Result) -> None:
    if result.status == "diverged":
        say(f"The run diverged at step {result.steps:,}. Try a lower optim.lr.", "red")
    else:
        test = "" if result.test_loss is None else f", test loss {result.test_loss:.4f}"
        mfu = "" if result.mfu is None else f", MFU {result.mfu:.1%}"
        loss = f"validation loss {result.val_loss:.4f} ({result.val_bpb:.3f} bits per byte)"
        say(f"Finished {result.steps:,} steps: {loss}{test}")
        say(f"Speed: {result.tokens_per_second:,.0f} tokens/s{mfu}, {result.peak_memory_bytes / 1e9:.2f} GB")
    counts = [f"{kind} {count}" for kind, count in result.events.items() if count or kind in ALWAYS_SHOWN]
    if "spike" not in result.events:
        counts.append("spikes and plateaus were not recorded, since train.diagnostics was off")
    say(f"Events: {', '.join(counts)}")
    say(f"Run folder: {result.run_dir}")
    if (curves := Path(result.run_dir, "curves.png")).exists():
        say(f"Curves: {curves}")
