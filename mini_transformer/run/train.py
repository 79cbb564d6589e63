"""`train` resolves the run, claims its folder, runs the loop and writes the result."""

import platform
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from mini_transformer import __version__
from mini_transformer.config.schema import Config, changed, checked
from mini_transformer.console import console, say, say_detail, warn
from mini_transformer.data.batches import order_key, windows_drawn
from mini_transformer.data.cache import prepare
from mini_transformer.errors import (
    BAD_INPUT,
    DIVERGED,
    InputError,
    Interrupted,
    Note,
    VariantCrashed,
    VariantError,
    on_stop_signal,
)
from mini_transformer.fairness.accounting import Sizes, show_sizes, sizes_of, treatment, treatment_notes
from mini_transformer.fairness.build import GPT
from mini_transformer.fairness.checks import check_state, mixes_positions, require_causal, require_no_dropped_penalty
from mini_transformer.formats import FORMAT
from mini_transformer.isolation import alone
from mini_transformer.monitor.events import spike_score
from mini_transformer.monitor.tracking import Tracker
from mini_transformer.plugins.imports import located
from mini_transformer.plugins.lookup import Variants, find_variants, registered_by
from mini_transformer.plugins.reads import Reads, recording_reads
from mini_transformer.run.load import load_model, some_logits, start_from
from mini_transformer.run.spec import RunSpec, require_memory, resolve
from mini_transformer.run.summary import show_result, warn_of_unused_settings
from mini_transformer.source import trainer_hash
from mini_transformer.storage.code import Code
from mini_transformer.storage.files import locked, to_json, write_atomic, write_record
from mini_transformer.storage.folder import DETAILS, LOGITS, READS, REPLACED, RunFolder
from mini_transformer.storage.records import Result, steady_speed
from mini_transformer.storage.reuse import find_run, new_folder
from mini_transformer.training import checkpoint
from mini_transformer.training.device import Hardware
from mini_transformer.training.launch import launched_rank
from mini_transformer.training.loop import Loop
from mini_transformer.training.step import Trainer
from mini_transformer.training.watcher import Watcher

RUNS = "runs"
EXIT_CODES = {"finished": 0, "diverged": DIVERGED, "refused": BAD_INPUT}


def train(
    config: Config, *, parent: str | Path = RUNS, plots: bool = True, modules: dict[str, Code] | None = None
) -> Result:
    """Trains, resumes, or returns the result of a run that has ended. A stop signal raises `Interrupted`, after saving.

    Without `config.run_dir` the folder is made under `parent`. `modules` keeps the user's code for the next call.
    """
    config, parent = checked(config), Path(parent)
    console.quiet = console.quiet or launched_rank() > 0
    modules = {} if modules is None else modules
    registered_by(config.ffn.modules, modules)  # so that a file that patches is refused, and not passed over
    variants = find_variants(config, modules)
    require_memory(config, variants)
    warn_of_unused_settings(config)
    spec = resolve(config, prepare(config), variants)
    return run(spec, partial(_folder_for, spec, parent), plots=plots)


def _folder_for(spec: RunSpec, parent: Path) -> RunFolder:
    if spec.config.run_dir:
        return RunFolder(spec.config.run_dir)
    if found := find_run(spec, parent, any_code=True):
        if spec.config.reuse == "any_code" or not (change := spec.code_change(found)):
            return found
        say(f"{found.path} is not reused: {change}. To accept it all the same, add reuse=any_code.")
    return new_folder(spec, parent)


def _claim(folder: RunFolder, spec: RunSpec) -> bool:
    """Makes this the run's folder, or refuses. Returns whether other code made the run that it holds."""
    config, change = spec.config, None
    drawn = windows_drawn(RunFolder(config.init_from)) if config.init_from else {}  # before it may be set aside
    if folder.make_room(config.overwrite):
        folder.begin(spec.inputs, spec.code_hash, spec.variants.code, drawn)
    elif found := spec.differences(folder):
        raise InputError(
            f"{folder.path} holds a different run: {'; '.join(found)}. Choose another run_dir, where "
            f"init_from={folder.path} would start from its weights, or add overwrite=true to replace it."
        )
    elif (change := spec.code_change(folder)) and config.reuse != "any_code":
        raise InputError(
            f"{folder.path} holds this run as other code made it: {change}. Add reuse=any_code to accept it, "
            "add overwrite=true to start again, or choose another run_dir."
        )
    if not folder.ended:
        folder.prepare_to_train(changed(config, {"ffn.init": config.ffn.init or "standard"}), spec.variants.code)
    return bool(change)


def run(
    spec: RunSpec, find_folder: Callable[[], RunFolder], plots: bool, wait: bool = False, device: str | None = None
) -> Result:
    """`wait` waits for a folder that is in use. `device` stands in for the config's, and is not stored."""
    hardware = Hardware(changed(spec.config, {"device": device}) if device else spec.config)
    on_main = hardware.processes.on_main
    with hardware.activate(), ExitStack() as stack:

        def claim() -> tuple[Path, bool]:
            stack.enter_context(locked(path := find_folder().path, wait))
            return path, _claim(RunFolder(path), spec)

        path, has_other_code = on_main(claim)
        folder = RunFolder(path)
        if on_main(lambda: folder.ended):
            say("This run has already ended. To redo it, add overwrite=true.")
        else:
            with _handling_failure(folder, hardware), _fresh_variants(spec, folder, hardware) as variants:
                _train(spec, hardware, variants, folder, plots, has_other_code)
        result = on_main(lambda: folder.result)
    assert result is not None
    if result.status == "refused":
        raise VariantError(result.reason)
    if has_other_code:
        result["reuse"] = "any_code"
        say("Other code made all or part of this run, which reuse=any_code accepts.")
    show_result(result)
    return result


@contextmanager
def _fresh_variants(spec: RunSpec, folder: RunFolder, hardware: Hardware) -> Iterator[Variants]:
    """While they run, the files that they read are noted in the folder."""

    def save(reads: Reads) -> None:
        if hardware.processes.rank == 0:
            write_record(folder.path / READS, {"files": reads})

    variants = spec.variants.fresh()
    with recording_reads(variants, folder.reads, save), variants.running():
        yield variants


@contextmanager
def _handling_failure(folder: RunFolder, hardware: Hardware) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if hardware.processes.rank == 0:
            _record_or_discard(folder, error)
        raise


def _record_or_discard(folder: RunFolder, error: Exception) -> None:
    """A run that crashes leaves a record. One that is refused leaves nothing, and neither costs the run it replaces."""
    replacing, has_saved = (folder.path / REPLACED).exists(), bool(folder.checkpoints)
    refused = isinstance(error, InputError) and not isinstance(error, VariantCrashed)
    if (replacing and isinstance(error, VariantError)) or ((replacing or refused) and not has_saved):
        folder.discard()
    else:
        folder.record_failure(str(error) if isinstance(error, InputError) else located(error))


def _new_model(spec: RunSpec, variants: Variants, folder: RunFolder) -> GPT:
    model = GPT(spec.config, spec.vocab_size, variants, folder.widths)
    if spec.config.init_from:
        start_from(spec.config.init_from, model)
    if variants.code:
        variants.code.mark_as_own()
    return model


def _train(
    spec: RunSpec, hardware: Hardware, variants: Variants, folder: RunFolder, plots: bool, has_other_code: bool
) -> None:
    config, corpus, on_main = spec.config, spec.corpus, hardware.processes.on_main
    model = _new_model(spec, variants, folder)
    sizes = sizes_of(model)
    show_sizes(config.ffn, sizes)
    skip = folder.drawn_before.get(order_key(config, spec.inputs.data), 0)
    if (epochs := spec.passes + skip * config.model.context / corpus.meta["tokens"]["train"]) > 1:
        together = ", with those of init_from" if skip else ""
        warn(f"This run will repeat its data: {epochs:.2f} passes over the training split{together}.")

    trainer = Trainer(config, hardware, corpus.tokens("train"), model, skip)
    loop = Loop(trainer, Watcher(trainer, corpus), folder)
    if variants.code:
        require_causal(model, trained=False)
        require_no_dropped_penalty(model)
    for note in _notes(trainer):
        loop.watcher.note(note)
    loop.start()
    if has_other_code:  # only now, when the checkpoint is known to fit
        on_main(lambda: folder.add_code(spec.code_hash, variants.code))
    mode = ("compiled" if hardware.compiled else "eager") + (", as a CUDA graph" if trainer.wants_graph else "")
    say_detail(f"Device: {hardware.device}, {hardware.precision}, {mode}. Run: {folder.path}")
    on_main(lambda: write_atomic(folder.path / "tokenizer.json", (corpus.path / "tokenizer.json").read_bytes()))
    tracker = Tracker(config, folder, asdict(sizes), enabled=hardware.processes.rank == 0)
    result, exit_code = Result(), 1
    signals: list[int] = []  # acted on between steps
    try:
        with on_stop_signal(signals.append):
            loop.run(tracker, signals)
            with trainer.optimizer.evaluating():
                ending = _ending(loop)
                result = on_main(lambda: write_result(loop, sizes, ending, plots))
            exit_code = EXIT_CODES.get(ending.status, 128 + loop.stopped_by)
            signum = loop.stopped_by or on_main(lambda: signals[0] if signals else 0)
    finally:
        tracker.finish(result, loop.monitor.events, exit_code)
    if signum:
        how = "the command without overwrite=true" if config.overwrite else "the command"
        saved = "and saved" if loop.saved_step == loop.step else f"with step {loop.saved_step:,} saved"
        say(f"Stopped at step {loop.step:,} {saved} in {folder.path}. Repeat {how} to resume.")
        raise Interrupted(signum)


def _notes(trainer: Trainer) -> list[Note]:
    notes = treatment_notes(trainer.model)
    accumulates = trainer.processes.micro_batch < trainer.processes.share
    recomputes = trainer.config.train.activation_checkpointing
    if trainer.model.variants.code and (accumulates or recomputes):
        notes += check_state(trainer.model, accumulates, recomputes)
    return notes


class Ending(NamedTuple):
    status: str
    test_loss: float | None = None
    reason: str | None = None  # why it was refused
    mixes_positions: bool | None = None  # measured on the final weights


def _ending(loop: Loop) -> Ending:
    if loop.step < loop.config.train.steps and not loop.monitor.diverged:
        return Ending("interrupted")
    loop.monitor.finish()
    if loop.monitor.diverged:
        return Ending("diverged")
    mixes = False
    if loop.trainer.model.variants.code:
        try:
            require_causal(loop.trainer.model, trained=True)
        except VariantError as error:
            if (loop.folder.path / REPLACED).exists():
                raise
            return Ending("refused", reason=str(error))
        if mixes := mixes_positions(loop.trainer.model):
            warn(f"ffn={loop.config.ffn.label} reads other positions, so it is not position-wise.")
    loss = loop.watcher.loss(split := loop.watcher.held_out)
    return Ending("finished", loss if split == "test" else None, mixes_positions=mixes)


def write_result(loop: Loop, sizes: Sizes, ending: Ending, plots: bool) -> Result:
    """Writes the model, the plots and result.json. That comes last, since it marks the folder as complete."""
    config, hardware, folder, watcher = loop.config, loop.hardware, loop.folder, loop.watcher
    status, test_loss, reason, mixes_positions = ending
    metrics, events = folder.metrics, loop.monitor.events
    val_losses = [row["val_loss"] for row in metrics if row.get("val_loss") is not None]
    val_loss = val_losses[-1] if status == "finished" else None
    seconds = sum(row["step_seconds"] for row in metrics)
    speed = steady_speed(metrics)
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
        write_record(folder.path / LOGITS, {"logits": some_logits(loaded)})
        if config.train.diagnostics:
            write_record(folder.path / DETAILS, watcher.details())
    if plots and status != "interrupted":
        from mini_transformer.monitor.plots import draw_run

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
