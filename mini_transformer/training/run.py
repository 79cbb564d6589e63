"""`train`: checks, data, the run folder, the loop, and the result."""

import platform
from collections import Counter
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import asdict
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mini_transformer import __version__
from mini_transformer.config.checks import validate
from mini_transformer.config.schema import Config, digest
from mini_transformer.console import console, say, warn
from mini_transformer.data.cache import Corpus, prepare
from mini_transformer.data.tokenizer import planned_vocab_size
from mini_transformer.diagnostics.monitor import EVENT_KINDS, spike_score
from mini_transformer.errors import DIVERGED, Interrupted
from mini_transformer.model.accounting import Sizes, measure, show_sizes
from mini_transformer.model.registry import is_built_in, names_in_use, source_digest
from mini_transformer.storage.files import FORMAT, locked, to_json, write_atomic
from mini_transformer.storage.folder import RunFolder
from mini_transformer.storage.identity import run_name
from mini_transformer.storage.records import Result, Row
from mini_transformer.training import checkpoint
from mini_transformer.training.hardware import Hardware
from mini_transformer.training.loop import Loop, deferred_signals
from mini_transformer.training.step import Trainer
from mini_transformer.training.tracking import Tracker
from mini_transformer.training.watch import Watcher

RUNS = "runs"


def identity(config: Config, corpus: Corpus) -> Row:
    """What decides a run's result beside its config."""
    meta = corpus.meta
    return {"data": meta["fingerprint"], "tokenizer": meta["tokenizer"], "variant": source_digest(config.ffn)}


def train(
    config: Config, *, corpus: Corpus | None = None, parent: str | Path = RUNS, wait: bool = False, plots: bool = True
) -> Result:
    """Trains, resumes, or returns the result of a run that has ended. A stop signal raises `Interrupted`, after saving.

    Without `config.run_dir` the folder is made under `parent`. `wait` waits for a folder that is in use.
    """
    validate(config)
    hardware = Hardware(config)
    console.quiet = console.quiet or hardware.processes.rank > 0
    hardware.require_memory(measure(config, planned_vocab_size(config.tokenizer)))
    corpus = corpus or prepare(config)
    corpus.require(config.model.context)
    config, known_by = resolved(config, corpus), identity(config, corpus)
    folder = RunFolder(config.run_dir or Path(parent, run_name(config, known_by)))

    with hardware.activate(), ExitStack() as stack:

        def claim() -> bool:
            stack.enter_context(locked(folder.path, wait))
            folder.claim(config, known_by, _built_in(config))
            return folder.ended

        if hardware.processes.on_main(claim):
            say("This run has already ended. To redo it, add overwrite=true.")
        else:
            _train(config, hardware, corpus, folder, plots)
        result = hardware.processes.on_main(lambda: folder.result)
    assert result is not None
    _show_result(result)
    return result


def _built_in(config: Config) -> bool:
    return all(map(is_built_in, names_in_use(config.ffn)))


def resolved(config: Config, corpus: Corpus) -> Config:
    """A copy that means the same from any working folder."""
    config = deepcopy(config)
    if config.tokenizer.kind != "bpe":
        config.tokenizer.vocab_size = corpus.meta["vocab_size"]
    globs = [(config.data, key) for key in ("path", "val_path", "test_path", "cache_dir")]
    for section, key in [*globs, (config.data, "hub"), (config.tokenizer, "name"), (config.ffn, "module")]:
        if value := getattr(section, key):
            path = Path(value).expanduser().absolute()
            if path.suffix == ".py" if key == "module" else key not in ("hub", "name") or path.exists():
                setattr(section, key, str(path))
    return config


def _train(config: Config, hardware: Hardware, corpus: Corpus, folder: RunFolder, plots: bool) -> None:
    sizes = measure(config, corpus.meta["vocab_size"])
    show_sizes(config, sizes)
    mode = "compiled" if hardware.compiled else "eager"
    say(f"Device: {hardware.device}, {hardware.precision}, {mode}. Run: {folder.path}")
    if (epochs := config.train.steps * config.tokens_per_step / corpus.meta["tokens"]["train"]) > 1:
        warn(f"This run will repeat its data: {epochs:.2f} passes over the training split.")

    trainer = Trainer(config, hardware, corpus.tokens("train"), corpus.meta["vocab_size"])
    if not _built_in(config):
        trainer.model.require_causal_ffn()
    loop = Loop(trainer, Watcher(trainer, corpus), folder)
    loop.resume()
    hardware.processes.on_main(
        lambda: write_atomic(folder.path / "tokenizer.json", (corpus.path / "tokenizer.json").read_bytes())
    )
    tracker = Tracker(config, folder, asdict(sizes), enabled=hardware.processes.rank == 0)
    result: Row = {}
    exit_code = 1
    try:
        with deferred_signals() as signals:
            loop.run(tracker, signals)
            stopped = loop.step < config.train.steps and not loop.monitor.diverged
            if not stopped:
                loop.monitor.finish()
            status = "interrupted" if stopped else "diverged" if loop.monitor.diverged else "finished"
            test_loss = loop.watcher.loss("test") if status == "finished" else None
            result = hardware.processes.on_main(lambda: _conclude(loop, corpus, sizes, status, test_loss, plots))
            exit_code = 128 + loop.stopped_by if stopped else DIVERGED * (status == "diverged")
            signum = loop.stopped_by or hardware.processes.on_main(lambda: signals[0] if signals else 0)
    finally:
        tracker.finish(result, loop.monitor.events, exit_code)
    if signum:
        say(f"Stopped at step {loop.step:,} and saved in {folder.path}. Repeat the command to go on.")
        raise Interrupted(signum)


def _conclude(loop: Loop, corpus: Corpus, sizes: Sizes, status: str, test_loss: float | None, plots: bool) -> Row:
    """Writes what a run leaves behind, result.json last: that is the mark of a folder that is whole."""
    config, hardware, folder, watcher = loop.config, loop.hardware, loop.folder, loop.watcher
    metrics, events = folder.metrics, loop.monitor.events
    val_losses = [row["val_loss"] for row in metrics if row.get("val_loss") is not None]
    val_loss = val_losses[-1] if status == "finished" else None
    seconds = sum(row["step_seconds"] for row in metrics)
    steady = metrics[len(metrics) // 10 :]  # past compilation and warm-up
    speed = len(steady) * config.tokens_per_step / sum(row["step_seconds"] for row in steady)
    counts = Counter(event["kind"] for event in events)
    result = {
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
        "data": {
            **{key: corpus.meta[key] for key in ("fingerprint", "tokenizer", "documents", "vocab_size")},
            "train_tokens": corpus.meta["tokens"]["train"],
            **watcher.describe(),
        },
        "tokens_per_second": speed,
        "train_seconds": seconds,
        "diagnostics_seconds": loop.watch_seconds,
        "mfu": hardware.mfu(3 * sizes.flops["total"] * speed),
        "peak_memory_bytes": hardware.peak_memory(),
        "events": {kind: counts[kind] for kind in EVENT_KINDS},
        "spike_score": {key: spike_score([row[key] for row in metrics]) for key in ("loss", "grad_norm")},
        "remedies": {key: getattr(config.optim, key) for key in ("skip_spikes", "adaptive_clip", "z_loss")},
        "hardware": hardware.describe(),
        "precision": hardware.precision,
        "compiled": hardware.compiled,
        "versions": _versions(),
    }
    loop.log_events()
    if status == "finished":
        checkpoint.save(folder.path / "model.safetensors", loop.trainer.model.tensors())
    if plots and status != "interrupted":
        from mini_transformer.diagnostics.plots import draw_run

        draw_run(folder, result)
    write_atomic(folder.path / "result.json", to_json(result, 2))
    if status != "interrupted":
        trouble = loop.monitor.trouble_from if status == "diverged" else None
        checkpoint.prune(folder, loop.step, int(trouble is None), trouble)
    return result


@cache
def _versions() -> dict[str, Any]:
    package = Path(__file__).parents[1]
    files = sorted(path for part in ("model", "data", "training") for path in (package / part).glob("*.py"))
    return {
        "mini_transformer": __version__,
        "code": digest([path.read_text("utf-8") for path in files]),
        "python": platform.python_version(),
        **{name: version(name) for name in ("torch", "tokenizers", "numpy")},
    }


def _show_result(result: Result) -> None:
    if result.status == "diverged":
        say(f"The run diverged at step {result.steps:,}. Try a lower optim.lr.", "red")
    else:
        test = "" if result.test_loss is None else f", test loss {result.test_loss:.4f}"
        mfu = "" if result.mfu is None else f", MFU {result.mfu:.1%}"
        loss = f"validation loss {result.val_loss:.4f} ({result.val_bpb:.3f} bits per byte)"
        say(f"Finished {result.steps:,} steps: {loss}{test}")
        say(f"Speed: {result.tokens_per_second:,.0f} tokens/s{mfu}, {result.peak_memory_bytes / 1e9:.2f} GB")
    always = ("spike", "outlier", "plateau")
    say("Events: " + ", ".join(f"{kind} {count}" for kind, count in result.events.items() if count or kind in always))
    say(f"Run folder: {result.run_dir}")
    if (curves := Path(result.run_dir, "curves.png")).exists():
        say(f"Curves: {curves}")
