"""What a real terminal shows. The commands write to a pseudo-terminal of 80 columns."""

import fcntl
import os
import pty
import random
import re
import shlex
import struct
import sys
import termios
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from rich.cells import cell_len
from rich.console import Console, ConsoleDimensions

from helpers import rows
from mini_transformer.cli import main
from mini_transformer.console import amount, console, say, say_command, show_table
from mini_transformer.report.answer import plot_intervals

LONG = "a_variant_whose_name_is_far_longer_than_any_table_has_room_for"


def read_all(descriptor):
    chunks = []
    with suppress(OSError):  # which is how Linux says that the other end has closed
        while chunk := os.read(descriptor, 65536):
            chunks.append(chunk)
    return b"".join(chunks).decode()


@pytest.fixture
def terminal(monkeypatch, few_pictures):
    """Calls a function, and returns the lines that stay on the screen, and all that was written to it."""

    def call(function, *args, columns=80):
        ours, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
        with (
            ThreadPoolExecutor() as pool,
            open(theirs, "w", encoding="utf-8") as stream,
            monkeypatch.context() as patch,
        ):
            written = pool.submit(read_all, ours)
            patch.setattr(sys, "stdout", stream)
            patch.setattr(sys, "stderr", stream)
            patch.setattr(console, "_environ", {"TERM": "xterm"})
            patch.setattr(console, "is_interactive", True)  # which it decided as the tests began
            patch.setattr(Console, "size", property(lambda _: ConsoleDimensions(*os.get_terminal_size(theirs))))
            status = function(*args)
        os.close(ours)
        assert not status, written.result()
        shown = re.sub(r"\x1b\[[\d;?]*[mlh]", "", written.result()).replace("\r\n", "\n")
        kept = re.sub(r"[^\n]*\n\r?\x1b\[1A", "", shown)  # a progress bar erases itself
        lines = [line.rpartition("\x1b[2K")[2] for line in kept.split("\n")]
        assert all(cell_len(line) <= columns or len(line.split()) == 1 for line in lines), lines
        return lines, shown

    return call


def test_a_study_shows_each_verdict_once_and_best_first(terminal, fake_study, tiny):
    arms = "study.variants=[gelu,relu,swiglu]", "study.seeds=4", "study.lrs=0.01", "study.workers=1", "study.dir=s"
    lines, written = terminal(main, ["study", *tiny, "train.steps=6", *arms])
    results = sorted(rows("s/results.csv"), key=lambda row: float(row["diff"] or 0))
    at = lines.index("Test loss against gelu, at 41.2k parameters and 384 tokens:")
    table = [line.split() for line in lines[at:] if line.endswith(tuple(row["verdict"] for row in results))]
    assert [(cells[0], cells[-1]) for cells in table] == [(row["variant"], row["verdict"]) for row in results]
    for cells, row in zip(table, results):
        assert {f"{float(row[key]):+.4f}" for key in ("diff", "low", "high") if row[key]} <= set(cells)
    assert " ".join(lines).lower().partition("warning")[0].count("better") == 1
    header, *body = lines[at + 2 : at + 6]
    assert [line[header.index(" 0 ") + 1] in "|+o" for line in body] == [True] * 3
    assert "of about 12 runs" in written and "(confirm," not in written
    assert terminal(main, ["report", "s"])[0][: len(table) + 5] == lines[at - 1 : at + len(table) + 4]
    assert "Parameters" not in " ".join(lines[at:]) and "Parameters" in " ".join(
        terminal(main, ["report", "s"], columns=160)[0]
    )


@pytest.mark.parametrize(
    "design",
    [
        ["study.ladder=[8,16]", "study.tokens_per_param=0.05"],
        ["study.checks=[wider,longer]", "study.pairs=all"],
        ["study.across.optim.weight_decay=[0,0.001]", "study.scores=spikes"],
    ],
)
def test_every_kind_of_study_fits_with_a_long_name(terminal, fake_study, tiny, design):
    arms = f"study.variants={{gelu: null, relu: null, {LONG}: {{ffn: swiglu}}}}", "study.seeds=2", "study.lrs=0.01"
    lines, _ = terminal(main, ["study", *tiny, *arms, *design, "study.workers=1", "study.dir=s", "study.report=false"])
    words = " ".join(lines).split()
    assert LONG in words
    assert all(f"{float(row['low']):+.4f}" in words for row in rows("s/results.csv")[1:3] if row["low"])


def test_the_other_tables_fit(terminal, tiny):
    words = " ".join(terminal(main, ["params", "ffn=moe", "model=gpt2"])[0]).split()
    assert {"blocks.*.ffn.experts.*.gate.weight", "muon", "56,659,968", "wider"} <= set(words)
    assert "41,248" not in words and "41,248" in " ".join(terminal(main, ["train", *tiny])[0]).split()
    assert "gelu ratio=2" in "\n".join(terminal(main, ["train", "-m", *tiny, "train.steps=1", "ffn.ratio=2,8/3"])[0])
    Path("r.csv").write_text(f"arm,loss\nold,3.1\nold,3.2\nold,3.15\n{LONG},2.1\n{LONG},2.3\n{LONG},2.2\n")
    lines, _ = terminal(main, ["compare", "r.csv", "--by=arm", "--value=loss"])
    assert lines.index(LONG) < lines.index("old") and "-0.9500" in lines[lines.index(LONG) + 1].split()
    command = f"study.command=python {LONG}.py --activation {{variant}} --seed {{seed}}"
    lines, _ = terminal(main, ["study", command, "study.pattern=loss (.*)", "study.variants=[a,b]", "--dry-run"])
    assert f"{LONG}.py" in " ".join(lines).split()


@pytest.mark.parametrize("columns", [20, 40, 80, 120])
def test_no_cell_is_ever_split_and_no_required_one_is_lost(terminal, columns):
    draw, left_out = random.Random(columns), []

    def show(*table):
        left_out[:] = show_table(*table)

    for _ in range(20):
        header = [f"Column {number}" for number in range(draw.randint(1, 8))]
        cells = [["".join(draw.choices("ab1.,-字", k=draw.randint(1, 24))) for _ in header] for _ in range(3)]
        optional = draw.sample(header[1:], draw.randint(0, len(header) - 1))
        lines, _ = terminal(show, header, cells, optional, columns=columns)
        expected = {cell for row in cells for name, cell in zip(header, row) if name not in left_out}
        assert expected <= set(" ".join(lines).split()) and set(left_out) <= set(optional)


def test_prose_and_commands_break_between_words(terminal):
    text = "swiglu-4x128 has 1,316,224 parameters. " * 9
    assert " ".join(terminal(say, text)[0]).split() == text.split()
    arguments = ["study", "data.path=my $HOME's text.txt", *(f"study.grid.key{n}=[1,2]" for n in range(9))]
    _, *lines = terminal(say_command, "Try", arguments)[0]
    assert shlex.split("\n".join(lines).replace("\\\n", ""))[-len(arguments) :] == arguments


def test_a_bar_covers_the_zero_line_only_if_its_interval_does():
    draw = random.Random(0)
    for _ in range(300):
        intervals = [
            sorted(draw.gauss(draw.choice([-1, 0, 1]), 1) * 10 ** draw.randint(-5, 0) for _ in range(3))
            for _ in range(3)
        ]
        axis, *bars = plot_intervals([*intervals, (-float("inf"), 0.0, float("inf"))])
        assert [bar[axis.index("0")] != "|" for bar in bars] == [
            *(low <= 0 <= high for low, _, high in intervals),
            True,
        ]


def test_amounts():
    assert list(map(amount, [384, 112_640, 999_900, 1_433_600, 2.2e9])) == ["384", "113k", "1M", "1.43M", "2.2B"]
