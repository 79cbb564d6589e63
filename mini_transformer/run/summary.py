"""What a run says of itself before and after training. Nothing here imports torch, so the first line comes at once."""

import textwrap
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path

from mini_transformer.config.compose import presets
from mini_transformer.config.schema import BUILT_IN_OPTIMIZERS, BYTE_VOCAB, Config, schema_defaults
from mini_transformer.console import say, say_command, say_detail, warn
from mini_transformer.errors import Note
from mini_transformer.storage.records import Result

SAMPLE_LINES, SAMPLE_WIDTH = 5, 76
OPTIMIZERS = {"muon": "Muon", "adamw": "AdamW"}


def show_intent(config: Config) -> None:
    model, optim = config.model, config.optim
    say_detail(
        f"Training {config.ffn.label} in a GPT of depth {model.n_layers}, width {model.d_model} and context "
        f"{model.context:,}, for {config.train.steps:,} steps of {config.tokens_per_step:,} tokens, "
        f"with {OPTIMIZERS.get(optim.name, optim.name)} at a learning rate of {optim.lr:g}."
    )


def show_result(result: Result) -> None:
    if result.status == "diverged":
        say(f"The run diverged at step {result.steps:,}. Try a lower optim.lr.", "red")
    else:
        test = "" if result.test_loss is None else f", test loss {result.test_loss:.4f}"
        say(f"Finished: validation loss {result.val_loss:.4f} ({result.val_bpb:.3f} bits per byte){test}")
        mfu = "" if result.mfu is None else f" (MFU {result.mfu:.1%})"
        memory = "Peak GPU memory" if result.hardware["device"] == "cuda" else "Memory (RAM)"
        say_detail(
            f"Speed: {result.tokens_per_second:,.0f} tokens/s{mfu}. {memory}: {result.peak_memory_bytes / 1e9:.2f} GB."
        )
    _show_events(result.events)
    say(f"Run folder: {result.run_dir}")
    if (curves := Path(result.run_dir, "curves.png")).exists():
        say_detail(f"Curves: {curves}")


def _show_events(counts: dict[str, int]) -> None:
    shown = [f"{kind} {count}" for kind, count in counts.items() if count or kind in ("spike", "plateau")]
    if "spike" not in counts:
        shown.append("spikes and plateaus were not recorded, since train.diagnostics was off")
    say_detail(f"Events: {', '.join(shown)}.")
    if counts.get("outlier"):
        say_detail("An outlier is a hard batch: its loss was high, and the model was unharmed.")


def show_sample(text: str, run_dir: str) -> None:
    """A model may write anything, so what a terminal would act on is left out."""
    lines = ("".join(filter(str.isprintable, line.expandtabs(4))).rstrip() for line in text.split("\n"))
    say("\nThe model writes:")
    for shown in [part for line in lines for part in textwrap.wrap(line, SAMPLE_WIDTH)][:SAMPLE_LINES]:
        say(f"  | {shown}")
    say_command("For more", ["sample", run_dir])


def warn_of_unused_settings(config: Config) -> None:
    for text in unused_settings(config):
        warn(text)


def unused_settings(config: Config) -> Iterator[Note]:
    """The settings that the config has, and that its run will not read. Each note's code is the key."""
    optim, steps = config.optim, config.train.steps
    if optim.warmup > steps:
        fact = f"optim.warmup={optim.warmup:g} is longer than train.steps={steps}, so the LR never peaks."
        yield Note("optim.warmup", fact)
    for keys, reason in _without_effect(config):
        for key in keys:
            if (value := attrgetter(key)(config)) != schema_defaults(Config)[key]:
                yield Note(key, f"{key}={value} has no effect {reason}.")


def _without_effect(config: Config) -> Iterator[tuple[list[str], str]]:
    """Keys that are not read in this config, and why."""
    ffn, optim = config.ffn, config.optim
    if set(ffn.layers or [ffn.name]) <= set(presets("ffn", None)) - {"moe"}:  # a user's variant may read any `ffn` key
        yield ["ffn.expert", "ffn.experts", "ffn.top_k", "ffn.balance"], "without ffn=moe"
    if ffn.hidden:
        yield ["ffn.ratio", "ffn.multiple_of"], f"on the width, since ffn.hidden={ffn.hidden} gives it"
    if optim.name != "muon":
        yield ["optim.momentum"], "without Muon"
    if optim.name not in BUILT_IN_OPTIMIZERS:
        yield ["optim.beta1", "optim.beta2"], f"on optim.name={optim.name}, which takes its settings from optim.options"
    if optim.schedule != "wsd":
        yield ["optim.decay"], f"with optim.schedule={optim.schedule}"
    if optim.schedule == "constant":
        yield ["optim.final_lr"], "with optim.schedule=constant"
    if config.tokenizer.kind == "bytes" and config.tokenizer.vocab_size != BYTE_VOCAB:
        yield ["tokenizer.vocab_size"], f"with tokenizer=bytes, which has {BYTE_VOCAB} tokens"
    if not config.data.hub:
        yield ["data.subset", "data.revision"], "without data.hub"
