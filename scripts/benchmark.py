"""Times the real training step on the CPU or a GPU, or else every command. docs/performance.md has the figures.

It needs `transformers` and `tiktoken`, which the package does not: pip install -e ".[dev]"
"""

import argparse
import runpy
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, count
from pathlib import Path

import numpy as np
import torch
from command_times import show_command_times
from earlier import checked_out, imported_from
from plain_loop import PlainLoop
from time_to_loss import show_time_to_loss
from verdict_cost import show_verdict_costs

from mini_transformer.config.compose import load_config
from mini_transformer.config.schema import Config, changed
from mini_transformer.console import say, show_table
from mini_transformer.data.tokenizer import planned_vocab_size
from mini_transformer.errors import BAD_INPUT, InputError
from mini_transformer.fairness.accounting import measure
from mini_transformer.fairness.build import GPT
from mini_transformer.plugins.registry import BUILT_IN_FFNS
from mini_transformer.training.device import DTYPES, Hardware
from mini_transformer.training.graph import warm_up_for_timing
from mini_transformer.training.step import Trainer

Step = Callable[[], object]
DEFAULT = ["experiment=nanogpt_cpu", "data.path=null"]  # the tokens are random, so no text is read


def random_tokens(config: Config) -> np.ndarray:
    return np.random.default_rng(0).integers(planned_vocab_size(config.tokenizer), size=2**20)


def our_trainer(config: Config) -> Trainer:
    model = GPT(config, planned_vocab_size(config.tokenizer))
    trainer = Trainer(config, Hardware(config), random_tokens(config), model)
    warm_up_for_timing(trainer)
    return trainer


def our_step(trainer: Trainer) -> Step:
    steps = count()

    def step() -> None:
        torch.use_deterministic_algorithms(trainer.hardware.deterministic)  # the plain loop turns it off
        trainer.train_step(next(steps) % trainer.config.train.steps + 1)

    return step


def plain_step(config: Config) -> Step:
    return PlainLoop(config, random_tokens(config), planned_vocab_size(config.tokenizer)).step


def race(steps: dict[str, Step], device: torch.device, rounds: int, length: int = 10) -> dict[str, list[float]]:
    """Seconds for a step, in each round. The contenders take turns, so a busy machine slows them alike."""
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds + 1):
        for name, step in steps.items():
            began = time.perf_counter()
            for _ in range(length):
                step()
            if device.type != "cpu":
                torch.accelerator.synchronize()
            seconds[name].append((time.perf_counter() - began) / length)
    return {name: times[1:] for name, times in seconds.items()}  # the first round compiles


def matrix_rate(hardware: Hardware) -> float:
    """FLOPs a second in one large product, in the precision that `auto` chose."""
    size = 8192 if hardware.cuda else 1024
    x = torch.randn(size, size, device=hardware.device, dtype=DTYPES[hardware.precision])
    return 2 * size**3 / min(race({"": lambda: x @ x}, hardware.device, 5)[""])


def peak_bytes(step: Step, hardware: Hardware) -> int:
    """The most that a step allocates beyond what is held between steps."""
    if hardware.cuda:
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - held
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")  # type: ignore[union-attr]
    return max(accumulate(size for _, size in events))


def activation_bytes(trainer: Trainer) -> int:
    """What one layer's FFN keeps for the backward pass."""
    config, hardware, kept = trainer.config, trainer.hardware, {}
    rows = config.tokens_per_step

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    sizes = []
    for length in rows, 2 * rows:  # the difference leaves out the weights
        kept.clear()
        x = torch.randn(1, length, config.model.d_model, device=hardware.device, requires_grad=True)
        with hardware.autocast(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            trainer.model.blocks[0].ffn(x)
        sizes.append(sum(kept.values()))
    return sizes[1] - sizes[0]


def spread(values: list[float], scale: float = 1.0) -> str:
    low, middle, high = np.percentile(values, [25, 50, 75]) * scale
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"


def against_transformers(config: Config, hardware: Hardware, rounds: int, compiled: bool) -> None:
    steps: dict[str, Step] = {}
    default = load_config()
    for mode in ["false", "true"][: 1 + compiled]:
        for precision in dict.fromkeys(["fp32", hardware.precision] if mode == "false" else [hardware.precision]):
            label = f"{precision}, {'compiled' if mode == 'true' else 'eager'}"
            variant = changed(config, {"precision": precision, "compile": mode})
            steps |= {f"transformers, {label}": plain_step(variant), f"ours, {label}": our_step(our_trainer(variant))}
            steps[f"default recipe, {label}"] = our_step(
                our_trainer(replace(variant, arch=default.arch, optim=default.optim))
            )
    seconds, rate = race(steps, hardware.device, rounds), matrix_rate(hardware)
    work = 3 * measure(config, planned_vocab_size(config.tokenizer)).flops["total"] * config.tokens_per_step
    rows = []
    for name, times in seconds.items():
        achieved, gains = work / statistics.median(times), np.divide(next(iter(seconds.values())), times).tolist()
        mfu = None if "fp32" in name else hardware.mfu(achieved)
        has_graph = hardware.cuda and config.train.cuda_graph != "false" and "transformers" not in name
        memory = "" if has_graph else f"{peak_bytes(steps[name], hardware) / 1e6:,.0f}"  # a graph holds its own
        ours = seconds[f"ours, {name.partition(', ')[2]}"]
        rows.append(
            (
                name,
                spread(times, 1e3),
                spread(gains),
                spread(np.divide(times, ours).tolist()),
                memory,
                f"{achieved / rate:.0%}",
                f"{mfu:.1%}" if mfu else "",
            )
        )
    show_table(("Loop", "Step, ms", "Speed-up", "Time over ours", "Peak MB", "Of matrix rate", "MFU"), rows)
    say(f"Medians of {rounds} rounds, with quartiles. Matrix rate: {rate / 1e9:,.0f} GFLOP/s in {hardware.precision}.")


def against_commit(commit: str, overrides: list[str], hardware: Hardware, rounds: int) -> None:
    def step_of(checkout: Path, recipe: list[str]) -> Step:
        with imported_from(checkout):
            benchmark = runpy.run_path(str(checkout / "scripts" / "benchmark.py"))
            return benchmark["our_step"](benchmark["our_trainer"](benchmark["load_config"](recipe)))

    recipes = {"As given": overrides, "The default run": [], "The default run, SwiGLU": ["ffn=swiglu"]}
    rows = []
    with checked_out(commit) as checkout:
        for name, recipe in recipes.items():
            steps = {"today": our_step(our_trainer(load_config(recipe))), commit: step_of(checkout, recipe)}
            today, earlier = race(steps, hardware.device, rounds, length=3).values()
            rows.append((name, spread(today, 1e3), spread(earlier, 1e3), spread(np.divide(today, earlier).tolist())))
    show_table(("Recipe", "Step, ms", f"At {commit}", "Ratio"), rows)


def across_variants(config: Config, hardware: Hardware, rounds: int) -> None:
    eager = replace(config, compile="false")
    trainers = {name: our_trainer(replace(eager, ffn=replace(config.ffn, name=name))) for name in BUILT_IN_FFNS}
    seconds = race({name: our_step(trainer) for name, trainer in trainers.items()}, hardware.device, rounds, 3)
    rows = [
        (name, spread(times, 1e3), spread(np.divide(times, seconds["gelu"]).tolist()))
        + (f"{activation_bytes(trainers[name]) / 1e6:.2f}",)
        for name, times in seconds.items()
    ]
    show_table(("FFN, eager", "Step, ms", "Against gelu", "Activations of one FFN, MB"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="default: nanoGPT's CPU recipe")
    parser.add_argument("--against", metavar="COMMIT", help="time an earlier commit of this repository too")
    parser.add_argument("--verdict", action="store_true", help="measure the cost of a verdict, and not of a step")
    parser.add_argument("--seeds", type=int, default=8, help="for --verdict; default: %(default)s")
    parser.add_argument(
        "--to-loss", action="store_true", help="time the way to the plain loop's last loss, on real text"
    )
    parser.add_argument("--commands", nargs=2, metavar=("SHORT", "LONG"), help="time every command, on these two texts")
    parser.add_argument("--only", default="", metavar="NAMES", help="for --commands, such as prepare,params")
    parser.add_argument("--rounds", type=int, help="default: 15 for a step, and 3 for a command")
    parser.add_argument("--no-compile", action="store_true", help="leave out the compiled loops")
    parser.add_argument("--no-variants", action="store_true", help="leave out the table of FFN variants")
    args = parser.parse_intermixed_args()
    if args.commands:
        show_command_times(args.commands, args.against, args.rounds or 3, args.only)
        return
    args.rounds = args.rounds or 15
    if args.verdict:
        show_verdict_costs(args.against, args.seeds, args.overrides)
        return
    if args.to_loss:
        show_time_to_loss(load_config(args.overrides))
        return
    overrides = args.overrides or DEFAULT
    config = load_config(overrides)
    hardware = Hardware(config)
    say("{name}, {threads} threads, torch {version}".format(**hardware.describe(), version=torch.__version__))
    with hardware.activate():
        if args.against:
            against_commit(args.against, overrides, hardware, args.rounds)
            return
        against_transformers(config, hardware, args.rounds, not args.no_compile)
        if not args.no_variants:
            across_variants(config, hardware, args.rounds)


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT)
