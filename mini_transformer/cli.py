"""The commands. Each imports what it needs when it runs, so that a typo is reported before torch has loaded."""

import argparse
import atexit
import gc
import io
import os
import re
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from mini_transformer import __version__
from mini_transformer.config.app import Done, EndedSweep, run_app
from mini_transformer.config.help import study_help
from mini_transformer.config.schema import Config, changed
from mini_transformer.console import console, is_brief, refuse, say, warn
from mini_transformer.data.text import given_encoding
from mini_transformer.errors import BAD_INPUT, DIVERGED, InputError, Interrupted
from mini_transformer.run.summary import show_intent, show_sample, warn_of_unused_settings
from mini_transformer.storage.code import Code
from mini_transformer.storage.files import to_json
from mini_transformer.storage.folder import DIAGNOSIS
from mini_transformer.training.launch import launched_rank

Args = argparse.Namespace
SAMPLE_TOKENS = 80


def train(argv: list[str]) -> int:
    """Train one run; with -m, every combination of the swept values."""
    console.quiet = console.quiet or launched_rank() > 0
    return run_app(partial(_train_job, {}), argv, _report_sweep)


def _train_job(modules: dict[str, Code], config: Config, shares_run_dir: bool) -> Done:
    """`modules` keeps the user's code, so that saving a file midway changes no job of a sweep."""
    show_intent(config)
    from mini_transformer.run import train as run
    from mini_transformer.run.load import load_run

    parent = run.RUNS
    if shares_run_dir and config.run_dir:  # the jobs get a folder each inside it
        parent, config = os.path.expanduser(config.run_dir), changed(config, {"run_dir": None})
    result = run.train(config, parent=parent, modules=modules)
    if result.val_loss is None:
        return Done(DIVERGED, run_dir=os.path.abspath(result.run_dir))
    if not is_brief.get() and launched_rank() == 0:
        try:
            show_sample(load_run(result.run_dir, config.trust_code).generate(tokens=SAMPLE_TOKENS), result.run_dir)
        except InputError as error:  # the run itself is sound
            warn(f"There is no sample of its text. {error}")
    return Done(0, result.val_loss, os.path.abspath(result.run_dir))


def _report_sweep(sweep: EndedSweep) -> None:
    from mini_transformer.report.runs import record_sweep
    from mini_transformer.report.write import write_report

    if launched_rank() == 0 and record_sweep(sweep):
        write_report([sweep.folder])


def params(argv: list[str]) -> int:
    """Show the parameters, their roles and the FLOPs of a config, without data or training."""

    def job(config: Config, _: bool) -> Done:
        from mini_transformer.data.tokenizer import planned_vocab_size
        from mini_transformer.fairness.accounting import build_on_meta, show_parameters

        warn_of_unused_settings(config)
        show_parameters(build_on_meta(config, planned_vocab_size(config.tokenizer)))
        return Done(0)

    return run_app(job, argv)


def prepare(argv: list[str]) -> int:
    """Fill the token cache, for compute nodes without a network."""

    def job(config: Config, _: bool) -> Done:
        from mini_transformer.data import cache

        warn_of_unused_settings(config)
        corpus = cache.prepare(config)
        corpus.require(config.model.context)
        say(f"Cached in {corpus.path}")
        return Done(0)

    return run_app(job, argv)


HYDRA_APPS = {command.__name__: command for command in (train, params, prepare)}


def study(args: Args) -> int:
    """Run an ablation: tune each arm, confirm on fresh seeds, and write the report."""
    from mini_transformer.api import conduct_study

    flags = {"study.dry_run=true": args.dry_run, "trust_code=true": args.trust_code}
    with _only_json(args):
        conducted = conduct_study([*args.overrides, *filter(flags.get, flags)], args.config_dir)
    if args.json:
        found = conducted.study
        results, cautions = (found.results, found.cautions) if found else ([], [])
        print(to_json({"results": results, "cautions": cautions}, 2))
    conducted.require_no_failures()
    return 0


def _only_json(args: Args) -> AbstractContextManager[object]:
    """Sends everything else that is printed to standard error, if --json was given."""
    return redirect_stdout(sys.stderr) if args.json else nullcontext()


def compare(args: Args) -> int:
    """Judge results that exist: a CSV or JSON file with a row for each run, or log files."""
    from mini_transformer.study.output import is_maximised, result_name
    from mini_transformer.tools.compare import judge_results, read_logs, read_table, show_comparison

    if args.pattern and not (args.by or args.value or args.seed_column):
        results = read_logs(args.sources, args.pattern, given_encoding(args.encoding))
    elif args.by and args.value and len(args.sources) == 1 and not args.pattern:
        results = read_table(
            _path(args.sources[0]), given_encoding(args.encoding), args.by, args.value, args.seed_column
        )
    else:
        raise InputError("Give either FILE --by COLUMN --value COLUMN, or NAME='GLOB' ... --pattern REGEX.")
    name = args.value or result_name(args.pattern)
    higher = is_maximised(name, args.higher_is_better, "--higher-is-better or --lower-is-better")
    paired = args.seed_column is not None
    rows, cautions = judge_results(results, args.baseline, args.margin, paired, higher)
    if args.json:
        print(to_json({"results": rows, "cautions": cautions}, 2))
    else:
        show_comparison(rows, cautions, paired, higher)
    return 0


def evaluate(args: Args) -> int:
    """Give a run's scores, on its own text or on another."""
    from mini_transformer.tools.evaluate import evaluate_run

    with _only_json(args):
        values = evaluate_run(args.run_dir, args.score, args.overrides, args.module, args.trust_code)
    if args.json:
        print(to_json(values, 2))
    else:
        say("\n".join(f"{name}: {'none' if value is None else format(value, '.6g')}" for name, value in values.items()))
    return 0


def report(args: Args) -> int:
    """Write the report of a study's or a sweep's folder, or of any run folders."""
    from mini_transformer.report.write import write_report

    write_report(args.folders, args.out, args.baseline)
    return 0


def diagnose(args: Args) -> int:
    """Find the spikes and plateaus of a run, or of any trainer's log."""
    from mini_transformer.monitor.events import describe
    from mini_transformer.tools.diagnose import Asked, read_curve
    from mini_transformer.tools.log_files import compile_log_pattern

    pattern = compile_log_pattern(args.pattern) if args.pattern else None
    columns = args.step_column, args.loss_column, args.val_column, args.lr_column
    curve = read_curve(args.source, Asked(*columns, pattern, args.run, given_encoding(args.encoding)))
    with _only_json(args):
        say("\n".join(curve.notes))
    if args.json:
        print(to_json(curve.events, 2))
    else:
        say("\n".join([*map(describe, curve.events), f"Rows: {len(curve.steps):,}. Events: {len(curve.events)}."]))
    if args.plot or not args.json:
        from mini_transformer.monitor.plots import draw_curve

        path = args.plot or (args.source / DIAGNOSIS if (args.source / "run.json").is_file() else Path())
        path = path / f"{args.source.resolve().name}.{DIAGNOSIS}" if path.is_dir() else path
        if path.resolve() == args.source.resolve():
            raise InputError(f"--plot {path} would replace the log itself. Give another name.")
        draw_curve(curve, path)
        with _only_json(args):
            say(f"Plot: {path}")
    return 0


def sample(args: Args) -> int:
    """Print text from a trained model."""
    from mini_transformer.run.load import load_run

    with redirect_stdout(sys.stderr):  # a warning is no part of the text
        run = load_run(args.run_dir, args.trust_code)
        text = run.generate(args.prompt, args.tokens, args.temperature, args.top_k, args.seed)
    print(text)
    return 0


def export(args: Args) -> int:
    """Write a folder that transformers loads."""
    from mini_transformer.run.load import load_run
    from mini_transformer.tools.export import export_run

    name = export_run(load_run(args.run_dir, args.trust_code), args.out_dir, args.with_code)
    say(f"Wrote a {name} to {args.out_dir}")
    return 0


def _path(text: str) -> Path:
    return Path(text).expanduser()


class _StoreOnce(argparse.Action):
    """argparse would let a second value replace the first in silence."""

    is_given = False

    def __call__(self, parser: argparse.ArgumentParser, args: Args, value: Any, flag: str | None = None) -> None:
        if flag and self.is_given and value != getattr(args, self.dest):
            raise InputError(f"{flag} is given twice. It takes one value.")
        self.is_given = True
        setattr(args, self.dest, value)


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    main = argparse.ArgumentParser("mini-transformer", description="Is this feed-forward design really better?")
    main.add_argument("--version", action="version", version=__version__)
    commands = main.add_subparsers(required=True, metavar="COMMAND")

    def add(command: Callable[[Any], int]) -> argparse.ArgumentParser:
        parser = commands.add_parser(command.__name__, help=command.__doc__, description=command.__doc__)
        parser.set_defaults(command=command)
        parser.register("action", None, _StoreOnce)
        if command in (compare, diagnose):
            parser.add_argument("--encoding", default="utf-8", help="of the files; default: %(default)s")
        if command in (study, evaluate, sample, export):
            parser.add_argument("--trust-code", action="store_true", help="let the code in someone else's folder run")
        return parser

    for app in HYDRA_APPS.values():
        add(app)
    parser = add(study)
    parser.epilog, parser.formatter_class = study_help(), argparse.RawDescriptionHelpFormatter
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="presets and keys, as below")
    parser.add_argument(
        "--config-dir", "-cd", metavar="DIR", type=os.path.expanduser, help="a folder of your own presets"
    )
    parser.add_argument("--dry-run", action="store_true", help="show the plan and estimate its time")
    parser.add_argument("--json", action="store_true", help="print one object, with results and cautions")
    parser = add(compare)
    parser.add_argument("sources", nargs="+", metavar="FILE | NAME=GLOB")
    parser.add_argument("--by", action="append", metavar="COLUMN", help="it names each run's arm; give one or more")
    parser.add_argument("--value", metavar="COLUMN", help="the column with each run's result")
    parser.add_argument("--seed-column", metavar="COLUMN", help="pair the runs by this column")
    parser.add_argument(
        "--pattern", metavar="REGEX", help="its last match in a log is the result; a group named step finds short logs"
    )
    parser.add_argument("--baseline", help="default: the first arm")
    parser.add_argument("--margin", type=float, help="the gap within which two arms are equivalent")
    direction = parser.add_mutually_exclusive_group()
    direction.add_argument("--higher-is-better", action="store_true", default=None)
    direction.add_argument("--lower-is-better", action="store_false", default=None, dest="higher_is_better")
    parser.add_argument("--json", action="store_true", help="print one object, with results and cautions")
    parser = add(evaluate)
    parser.add_argument("run_dir", type=_path)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="other text, such as data.path=other.txt")
    parser.add_argument("--score", action="append", default=[], metavar="NAME", help="it may be given several times")
    parser.add_argument("--module", metavar="FILE", help="the file that registers scores of your own")
    parser.add_argument("--json", action="store_true", help="print an object of name to value")
    parser = add(report)
    parser.add_argument("folders", nargs="+", type=_path, metavar="DIR")
    parser.add_argument("--out", type=_path, help="default: the study's folder, or ./report")
    parser.add_argument("--baseline", help="the arm that the others are compared with")
    parser = add(diagnose)
    parser.add_argument("source", type=_path, metavar="FILE_OR_RUN")
    parser.add_argument("--json", action="store_true", help="print a list of events, and plot only if asked")
    parser.add_argument("--plot", type=_path, help="default: in the run's folder, or else the working folder")
    for name in "step", "loss", "val", "lr":
        parser.add_argument(f"--{name}-column", metavar="NAME")
    parser.add_argument("--pattern", metavar="REGEX", help="for each line, with groups named loss, step, val_loss, lr")
    parser.add_argument("--run", type=int, metavar="NUMBER", help="which run to read, if the log holds several")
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
    parser.add_argument("--with-code", action="store_true", help="for any model; it loads with trust_remote_code")
    return main, commands.choices


def _run(argv: list[str]) -> int:
    command, rest = (argv[0], argv[1:]) if argv else ("", [])
    if command in ("-sc", "--shell-completion"):  # the shell asks the program, and Hydra knows no command words
        os.environ["COMP_LINE"] = re.sub(r"^(\S+) +[a-z]+ ", r"\1 ", os.environ.get("COMP_LINE", ""))
        return train(argv)
    if command in HYDRA_APPS:
        return HYDRA_APPS[command](rest)
    parser, commands = _parsers()
    args = commands[command].parse_intermixed_args(rest) if command in commands else parser.parse_args(argv)
    return args.command(args)


def main(argv: Sequence[str] | None = None) -> int:
    gc.set_threshold(100_000)  # imports make a million objects that all stay, and collecting would walk them often
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a name that the terminal's encoding lacks
    try:
        return _run(list(sys.argv[1:] if argv is None else argv))
    except InputError as error:
        refuse(error)
        return BAD_INPUT
    except KeyboardInterrupt as stop:
        return 128 + (stop.signum if isinstance(stop, Interrupted) else signal.SIGINT)
