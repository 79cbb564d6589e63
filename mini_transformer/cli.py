"""The commands. Each imports what it needs when it runs, so that a typo is reported before torch has loaded."""

import argparse
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mini_transformer import __version__
from mini_transformer.config.compose import build, load_config, sweep
from mini_transformer.console import console, say, warn
from mini_transformer.errors import BAD_INPUT, DIVERGED, InputError, Interrupted
from mini_transformer.storage.files import to_json

Args = argparse.Namespace


def train(args: Args) -> int:
    """Train one run; with -m, every combination of the swept values."""
    jobs = sweep(args.overrides, args.multirun)
    configs = [build(job, args.config_dir) for job in jobs]
    from mini_transformer.model.variants import find_variants
    from mini_transformer.training import run

    if len(jobs) == 1:
        return DIVERGED * (run.train(configs[0]).status == "diverged")
    modules: dict[str, Any] = {}
    fixed = [find_variants(config, modules) for config in configs]  # so that saving a file midway changes no job
    outcomes = []
    for number, (job, config, variants) in enumerate(zip(jobs, configs, fixed), 1):
        label = " ".join(f"{key}={value}" for key, value in job.items() if any(o[key] != value for o in jobs))
        say(f"\nJob {number} of {len(jobs)}: {label}", "bold")
        parent, config.run_dir = config.run_dir or run.RUNS, None  # the jobs get a folder each inside run_dir
        try:
            result = run.train(config, parent=parent, variants=variants)
            finished = result.status == "finished"
            outcomes.append((DIVERGED * (not finished), label, f"{result.val_loss:.4f}" if finished else "diverged"))
        except InputError as error:
            outcomes.append((_refuse(error), label, "refused"))
    say("\nValidation losses:\n" + "\n".join(f"  {outcome:>8}  {label}" for _, label, outcome in outcomes))
    return min((status for status, _, _ in outcomes if status), default=0)


def params(args: Args) -> int:
    """Show the parameters and FLOPs of a config, without data or training."""
    config = load_config(args.overrides, args.config_dir)
    from mini_transformer.data.tokenizer import planned_vocab_size
    from mini_transformer.model.accounting import role_notes, show_roles, show_sizes, sizes_of, sketch

    vocab_size = planned_vocab_size(config.tokenizer)
    model = sketch(config, vocab_size)
    show_roles(model)
    show_sizes(config, sizes_of(model))
    for note in role_notes(model):
        warn(note)
    say(f"Counted with a vocabulary of {vocab_size:,}.")
    return 0


def prepare(args: Args) -> int:
    """Fill the token cache, for compute nodes without a network."""
    config = load_config(args.overrides, args.config_dir)
    from mini_transformer.data import cache

    corpus = cache.prepare(config)
    corpus.require(config.model.context)
    say(f"Cached in {corpus.path}")
    return 0


def study(args: Args) -> int:
    """Run an ablation: tune each arm, confirm on fresh seeds, and write the report."""
    from mini_transformer.api import run_study

    run_study([*args.overrides, "study.dry_run=true"] if args.dry_run else args.overrides, args.config_dir)
    return 0


def report(args: Args) -> int:
    """Write the report of a study folder, or of any run folders."""
    from mini_transformer.report.write import write_report

    write_report(args.folders, args.out, args.baseline)
    return 0


def diagnose(args: Args) -> int:
    """Find the spikes and plateaus of a run, or of any CSV of losses."""
    from mini_transformer.diagnostics.curves import read_curve
    from mini_transformer.diagnostics.monitor import describe

    rows, events = read_curve(args.source, args.step_column, args.loss_column, args.lr_column)
    if args.json:
        print(to_json(events, 2))
    else:
        say("\n".join([*map(describe, events), f"Rows: {len(rows):,}. Events: {len(events)}."]))
    if args.plot or not args.json:
        from mini_transformer.diagnostics.plots import draw_curve

        path = args.plot or Path(f"{args.source.resolve().name}.diagnosis.png")
        draw_curve(rows, events, path)
        print(f"Plot: {path}", file=sys.stderr if args.json else sys.stdout)
    return 0


def sample(args: Args) -> int:
    """Print text from a trained model."""
    from mini_transformer.sample import generate
    from mini_transformer.training.load import load_run

    print(
        generate(
            load_run(args.run_dir, args.trust_code), args.prompt, args.tokens, args.temperature, args.top_k, args.seed
        )
    )
    return 0


def export(args: Args) -> int:
    """Write a folder that transformers loads."""
    from mini_transformer.export import export_run
    from mini_transformer.training.load import load_run

    say(f"Wrote a {export_run(load_run(args.run_dir, args.trust_code), args.out_dir)} to {args.out_dir}")
    return 0


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    main = argparse.ArgumentParser("mini-transformer", description="Is this feed-forward design really better?")
    main.add_argument("--version", action="version", version=__version__)
    commands = main.add_subparsers(required=True, metavar="COMMAND")

    def add(command: Callable[[Args], int], overrides: bool = False) -> argparse.ArgumentParser:
        parser = commands.add_parser(command.__name__, help=command.__doc__, description=command.__doc__)
        parser.set_defaults(command=command)
        if overrides:
            parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as ffn=swiglu train.steps=1e3")
            parser.add_argument(
                "--config-dir", "-cd", type=lambda t: str(_path(t)), help="a folder of your own presets"
            )
        if overrides or command in (sample, export):
            parser.add_argument("--trust-code", action="store_true", help="let a run folder's own code run")
        return parser

    add(train, overrides=True).add_argument("-m", "--multirun", action="store_true", help="such as -m ffn=relu,swiglu")
    add(params, overrides=True)
    add(prepare, overrides=True)
    add(study, overrides=True).add_argument(
        "--dry-run", action="store_true", help="show the plan and estimate its time"
    )
    parser = add(report)
    parser.add_argument("folders", nargs="+", type=_path, metavar="DIR")
    parser.add_argument("--out", type=_path, help="default: the study's folder, or ./report")
    parser.add_argument("--baseline", help="the arm that the others are compared with")
    parser = add(diagnose)
    parser.add_argument("source", type=_path, metavar="FILE_OR_RUN")
    parser.add_argument("--json", action="store_true", help="print a list of events, and plot only if asked")
    parser.add_argument("--plot", type=_path, help="default: NAME.diagnosis.png in the working folder")
    for name in "step", "loss", "lr":
        parser.add_argument(f"--{name}-column", metavar="NAME")
    parser = add(sample)
    parser.add_argument("run_dir", type=_path)
    parser.add_argument("--prompt", default="")
    parser.add_argument("--tokens", type=int, default=300, help="default: %(default)s")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 is greedy; default: %(default)s")
    parser.add_argument("--top-k", type=int, default=40, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0)
    parser = add(export)
    parser.add_argument("run_dir", type=_path)
    parser.add_argument("out_dir", type=_path)
    return main, commands.choices


def _refuse(error: InputError) -> int:
    if not console.quiet:  # under torchrun, the first process speaks for all
        print(f"Error: {error}", file=sys.stderr)
    return BAD_INPUT


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser, commands = _parsers()
    args = (
        commands[argv[0]].parse_intermixed_args(argv[1:]) if argv and argv[0] in commands else parser.parse_args(argv)
    )
    if "overrides" in args and args.trust_code:
        args.overrides.append("trust_code=true")
    try:
        return args.command(args)
    except InputError as error:
        return _refuse(error)
    except KeyboardInterrupt as stop:
        return 128 + (stop.signum if isinstance(stop, Interrupted) else signal.SIGINT)
