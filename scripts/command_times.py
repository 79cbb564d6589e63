"""Times each command in a process of its own, as a user calls it, beside an earlier commit and a plain script."""

import compileall
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
from earlier import ROOT, checked_out

from mini_transformer.console import say, show_table
from mini_transformer.errors import InputError

TODAY, PEER = "Today", "Peer"
OUT = "out"  # what is written here is removed before each timing


class Case(NamedTuple):
    name: str
    command: str
    peer: str = ""  # a function of peers.py, and its arguments
    before: tuple[str, ...] = ()  # commands that make its input. Each is run once, and is not timed.


def cases(short: str, long: str) -> list[Case]:
    """They take the paths of a short and a long text."""
    prepare = f"prepare data.cache_dir={OUT}"
    nanogpt = f"experiment=nanogpt_cpu data.path={short} train.eval_every=0"
    models = {
        "1M": f"model=tiny data.path={short} train.steps=5",
        "27M": f"model=small data.path={short} train.steps=1 train.batch_size=2",
    }
    trained = {size: (f"train {model} run_dir={size}", f"export {size} {size}.hf") for size, model in models.items()}
    studies = {
        "4 runs": "study study.variants=[gelu,swiglu] study.seeds=2 study.lrs=0.01 model=micro train.steps=20",
        "quick": "study study=quick",
    }
    stored = {size: f"{study} study.dir={shlex.quote(size)}" for size, study in studies.items()}
    arms = {count: " ".join(f"{arm}=../logs/{count}-{arm}-*.log" for arm in "abc") for count in (9, 300)}
    return [
        Case("prepare, GPT-2, short", f"{prepare} data.path={short} tokenizer=pretrained", f"tiktoken {short}"),
        Case("prepare, GPT-2, long", f"{prepare} data.path={long} tokenizer=pretrained", f"tiktoken {long}"),
        Case("prepare, bpe, long", f"{prepare} data.path={long} tokenizer=bpe", f"tokenizers {long}"),
        Case("prepare, bytes, long", f"{prepare} data.path={long} tokenizer=bytes", f"numpy {long}"),
        Case("params, 1M", "params", "params 2048 128 4 4 128"),
        Case("params, 88M", "params model=gpt2 ffn=swiglu", "params 2048 768 12 12 1024"),
        Case("train, the default, 1 step", f"train train.steps=1 run_dir={OUT}", before=("prepare",)),
        *(
            Case(
                f"train, nanoGPT's, {steps} steps",
                f"train {nanogpt} train.steps={steps} run_dir={OUT}",
                f"train {short} {steps}",
                (f"prepare {nanogpt}",),
            )
            for steps in (10, 500)
        ),
        *(
            Case(f"sample, {size}", f"sample {size} --tokens {tokens}", f"sample {size}.hf {tokens}", trained[size])
            for size, tokens in zip(models, (100, 500))
        ),
        *(
            Case(
                f"evaluate, {size}",
                f"evaluate {size} data.test_path={short}",
                f"evaluate {size}.hf {short}",
                trained[size],
            )
            for size in models
        ),
        *(Case(f"export, {size}", f"export {size} {OUT}", f"export {size}.hf", trained[size]) for size in models),
        *(Case(f"study, {size}", f"{study} study.dir={OUT}") for size, study in studies.items()),
        *(Case(f"study again, {size}", study, before=(study,)) for size, study in stored.items()),
        *(Case(f"report, {size}", f"report '{size}' --out {OUT}", before=(stored[size],)) for size in studies),
        *(
            Case(f"compare, {count} logs", f"compare {globs} --pattern 'val loss (\\S+)'", f"compare {globs}")
            for count, globs in arms.items()
        ),
        *(
            Case(f"diagnose, {rows:,} rows", f"diagnose ../logs/{rows}.csv", f"plot ../logs/{rows}.csv")
            for rows in (5000, 500_000)
        ),
    ]


def write_logs(folder: Path) -> None:
    """Noisy curves that fall as a power of the step."""
    folder.mkdir()
    random = np.random.default_rng(0)

    def curve(rows: int) -> enumerate[float]:
        return enumerate(2 + 8 * np.arange(1, rows + 1) ** -0.3 + random.normal(0, 0.02, rows), 1)

    for rows in 5000, 500_000:
        (folder / f"{rows}.csv").write_text("step,loss\n" + "".join(f"{i},{loss:.4f}\n" for i, loss in curve(rows)))
    for count in 9, 300:
        for number in range(count):
            lines = (f"step {i}: {'train' if i % 100 else 'val'} loss {loss:.4f}\n" for i, loss in curve(5000))
            (folder / f"{count}-{'abc'[number % 3]}-{number}.log").write_text("".join(lines))


class Contender:
    """A checkout, with a working folder and a token cache of its own."""

    def __init__(self, checkout: Path, folder: Path) -> None:
        folder.mkdir()
        compileall.compile_dir(checkout / "mini_transformer", quiet=2)
        self.folder, self.has_run = folder, set[str]()
        hub = os.environ.get("HF_HOME") or Path(
            os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface"
        )
        self.environment = os.environ | {
            "PYTHONPATH": str(checkout),
            "XDG_CACHE_HOME": str(folder),
            "HF_HOME": str(hub),
        }

    def make_input(self, case: Case) -> None:
        for command in case.before:
            if command not in self.has_run:
                self.seconds(command)
                self.has_run.add(command)

    def seconds(self, command: str, program: tuple[str, ...] = ("-m", "mini_transformer")) -> float:
        shutil.rmtree(self.folder / OUT, ignore_errors=True)
        (self.folder / ".ledger.jsonl").unlink(missing_ok=True)  # or an earlier study would add runs to this one
        words, began = [sys.executable, *program, *shlex.split(command)], time.perf_counter()
        done = subprocess.run(words, cwd=self.folder, env=self.environment, capture_output=True, text=True)
        if done.returncode:
            raise InputError(f"`{shlex.join(words)}` failed:\n{done.stderr[-2000:]}")
        return time.perf_counter() - began


def show_command_times(texts: list[str], commit: str | None, rounds: int, only: str) -> None:
    """The contenders take turns, so that a busy machine slows them alike."""
    paths = [shlex.quote(os.path.abspath(text)) for text in texts]
    chosen = [case for case in cases(*paths) if case.name.startswith(tuple(only.split(",")))]
    peers, rows = (str(ROOT / "scripts" / "peers.py"),), []
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_logs(scratch / "logs")
        contenders = {TODAY: (today := Contender(ROOT, scratch / "today"))}
        if commit:
            contenders[commit] = Contender(stack.enter_context(checked_out(commit)), scratch / "earlier")
        for case in [Case("import torch", "", "import_torch"), *chosen]:
            times = defaultdict(list)
            for contender in contenders.values():
                contender.make_input(case)
            for _ in range(rounds):
                for name, contender in contenders.items() if case.command else ():
                    times[name].append(contender.seconds(case.command))
                if case.peer:
                    times[PEER].append(today.seconds(case.peer, peers))
            medians = {name: statistics.median(seconds) for name, seconds in times.items()}
            say(f"{case.name}: {', '.join(f'{name} {seconds:.2f} s' for name, seconds in medians.items())}")
            rows.append([case.name, *(_cell(medians, name) for name in (TODAY, commit, PEER))])
    show_table(("Command", "Seconds", f"At {commit}", PEER), rows)
    say(f"Medians of {rounds} rounds. In brackets is how many times as long it takes as today's command.")


def _cell(medians: dict[str, float], name: str | None) -> str:
    if name not in medians:
        return ""
    ratio = f" ({medians[name] / medians[TODAY]:.2f})" if TODAY in medians and name != TODAY else ""
    return f"{medians[name]:.1f}{ratio}"
