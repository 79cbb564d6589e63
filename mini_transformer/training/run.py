"""`train`: checks, data, the run folder, then the loop."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path

from mini_transformer.compat.format_1_roles import format_1_roles
from mini_transformer.config.checks import checked
from mini_transformer.config.schema import Config
from mini_transformer.console import console, say, warn
from mini_transformer.data.cache import Corpus
from mini_transformer.data.tokenizer import planned_vocab_size
from mini_transformer.errors import BAD_INPUT, DIVERGED, InputError, Interrupted, VariantCrashed, VariantError
from mini_transformer.fairness.accounting import measure, show_sizes, sizes_of
from mini_transformer.fairness.behaviour import check_state, mixes_positions, require_causal
from mini_transformer.fairness.build import GPT
from mini_transformer.fairness.treatment import treatment_notes
from mini_transformer.signals import on_stop_signal
from mini_transformer.storage.files import locked, write_atomic
from mini_transformer.storage.folder import REPLACED, RunFolder
from mini_transformer.storage.records import Result
from mini_transformer.training.hardware import Hardware
from mini_transformer.training.identify import corpus_for, identify, resolve_run_folder, resolved, resumable
from mini_transformer.training.load import start_from
from mini_transformer.training.loop import Loop
from mini_transformer.training.replay import why_not_replayed
from mini_transformer.training.result import Ending, show_result, write_result
from mini_transformer.training.step import Trainer
from mini_transformer.training.tracking import Tracker
from mini_transformer.training.unused import warn_of_unused_settings
from mini_transformer.training.warm_up import warm_up
from mini_transformer.training.watch import Watcher
from mini_transformer.variants.imports import located
from mini_transformer.variants.lookup import Variants, find_variants

RUNS = "runs"
EXIT_CODES = {"finished": 0, "diverged": DIVERGED, "refused": BAD_INPUT}


def train(
    config: Config,
    *,
    corpus: Corpus | None = None,
    parent: str | Path = RUNS,
    wait: bool = False,
    plots: bool = True,
    variants: Variants | None = None,
) -> Result:
    """Trains, resumes, or returns the result of a run that has ended. A stop signal raises `Interrupted`, after saving.

    Without `config.run_dir` the folder is made under `parent`. `wait` waits for a folder that is in use.
    """
    config = checked(config)
    variants = variants or find_variants(config)
    hardware = Hardware(config)
    on_main = hardware.processes.on_main
    console.quiet = console.quiet or hardware.processes.rank > 0
    hardware.require_memory(measure(config, planned_vocab_size(config.tokenizer), variants))
    if corpus is None:  # a study brings its own, and has given these warnings in its plan
        warn_of_unused_settings(config)
        corpus = corpus_for(config, resumable(config, Path(parent)))
    corpus.require(config.model.context)
    config, identity = resolved(config, corpus, variants), identify(config, corpus, variants)

    with hardware.activate(), ExitStack() as stack:

        def replays(stored: RunFolder) -> bool:
            return not why_not_replayed(stored, variants)

        def claim() -> tuple[Config, RunFolder]:
            settled, folder = resolve_run_folder(config, identity, Path(parent), replays)
            stack.enter_context(locked(folder.path, wait))
            folder.claim(settled, identity, variants.code)
            if config.run_dir and (reason := why_not_replayed(folder, variants)):
                raise InputError(
                    f"{folder.path} holds a different run: {reason}. "
                    "Choose another run_dir, or add overwrite=true to replace it."
                )
            return settled, RunFolder(folder.path)

        config, folder = on_main(claim)
        if variants.code and folder.about["format"] == 1:
            warn(f"{folder.path} has no copy of its variant's code, and most edits to that would go unnoticed.")
        if on_main(lambda: folder.ended):
            say("This run has already ended. To redo it, add overwrite=true.")
        else:
            with _handling_failure(folder, hardware), variants.report_user_errors():
                _train(config, hardware, variants, corpus, folder, plots)
        result = on_main(lambda: folder.result)
    assert result is not None
    if result.status == "refused":
        raise VariantError(result.reason)
    show_result(result)
    return result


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


def _new_model(config: Config, variants: Variants, vocab_size: int, folder: RunFolder) -> GPT:
    model = GPT(config, vocab_size, variants, folder.widths)
    if config.init_from:
        start_from(config.init_from, model)
    if folder.about["format"] == 1:
        model.roles = format_1_roles(model)
    if variants.code:
        variants.code.mark_as_own()
        require_causal(model, trained=False)
    return model


def _train(
    config: Config, hardware: Hardware, variants: Variants, corpus: Corpus, folder: RunFolder, plots: bool
) -> None:
    on_main = hardware.processes.on_main
    model = _new_model(config, variants, corpus.meta["vocab_size"], folder)
    sizes = sizes_of(model)
    show_sizes(config.ffn, sizes)
    if (epochs := config.tokens_per_run / corpus.meta["tokens"]["train"]) > 1:
        warn(f"This run will repeat its data: {epochs:.2f} passes over the training split.")

    trainer = Trainer(config, hardware, corpus.tokens("train"), model)
    loop = Loop(trainer, Watcher(trainer, corpus), folder)
    for note in _notes(trainer, folder):
        loop.watcher.note(note)
    loop.resume()
    warm_up(trainer)
    mode = ("compiled" if hardware.compiled else "eager") + (", as a CUDA graph" if trainer.replay else "")
    say(f"Device: {hardware.device}, {hardware.precision}, {mode}. Run: {folder.path}")
    on_main(lambda: write_atomic(folder.path / "tokenizer.json", (corpus.path / "tokenizer.json").read_bytes()))
    tracker = Tracker(config, folder, asdict(sizes), enabled=hardware.processes.rank == 0)
    result, exit_code = Result(), 1
    signals: list[int] = []  # acted on between steps
    try:
        with on_stop_signal(signals.append):
            loop.run(tracker, signals)
            ending = _ending(loop)
            result = on_main(lambda: write_result(loop, sizes, ending, plots))
            exit_code = EXIT_CODES.get(ending.status, 128 + loop.stopped_by)
            signum = loop.stopped_by or on_main(lambda: signals[0] if signals else 0)
    finally:
        tracker.finish(result, loop.monitor.events, exit_code)
    if signum:
        how = "the command without overwrite=true" if config.overwrite else "the command"
        say(f"Stopped at step {loop.step:,} and saved in {folder.path}. Repeat {how} to go on.")
        raise Interrupted(signum)


def _notes(trainer: Trainer, folder: RunFolder) -> list[str]:
    notes = treatment_notes(trainer.model)
    accumulates = trainer.processes.micro_batch < trainer.processes.share
    recomputes = trainer.config.train.activation_checkpointing
    if trainer.model.variants.code and (accumulates or recomputes):
        notes += check_state(trainer.model, accumulates, recomputes)
    if folder.identity.witness == {}:
        notes.append("The variant fails on the batch that replays it, so only its source says whether it has changed.")
    return notes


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
    test_loss = loop.watcher.loss("test") if "test" in loop.watcher.rows else None
    return Ending("finished", test_loss, mixes_positions=mixes)
