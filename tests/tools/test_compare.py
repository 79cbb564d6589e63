"""Results that exist already: the function and the command."""

import json
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from scipy import stats

from helpers import finish, rows, shared, start
from mini_transformer import InputError, compare
from mini_transformer.study.output import compile_pattern, is_maximised, last_number, result_name

OLD, NEW = [0.50, 0.52, 0.51, 0.48], [0.70, 0.73, 0.70]


def answer(cli, *args):
    status, out, error = cli("compare", *args, "--json")
    assert status == 0, error
    return json.loads(out)


def test_unpaired_arms_get_welchs_test_in_either_direction():
    expected = stats.ttest_ind(NEW, OLD, equal_var=False)
    for higher, verdict in (True, "better"), (False, "worse"):
        found = compare({"old": OLD, "new": NEW}, "old", paired=False, higher_is_better=higher)["new"]
        assert (found.p, found.low, found.high) == pytest.approx((expected.pvalue, *expected.confidence_interval()))
        assert found.verdict == verdict
    lost = compare({"old": OLD, "new": [*NEW, None]}, "old", paired=False, higher_is_better=True)["new"]
    assert lost.verdict == "inconclusive"


def test_real_replicates_agree_with_scipy(cli):
    path = shared("runs/modded_replicates.csv")
    losses = {}
    for row in rows(path):
        losses.setdefault(row["recipe"], []).append(float(row["val_loss"]))
    base, *others = answer(cli, path, "--by", "recipe", "--value", "val_loss")["results"]
    for row in others:
        expected = stats.ttest_ind(losses[row["variant"]], losses[base["variant"]], equal_var=False)
        assert (row["ci_low"], row["ci_high"]) == pytest.approx(tuple(expected.confidence_interval()))
        assert row["p"] == pytest.approx(1 - (1 - expected.pvalue) ** 2, abs=1e-12)


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("arm,seed,acc", "{},{},{}"),
        ('\ufeff"Arm","Seed","Acc","Notes"', '"{}","{}","{}","a, b\nc"'),
        ("arm;seed;acc", "{} ;{};{}"),
        ("arm\tseed\tacc", "{}\t{}.0\t{}\n"),
    ],
)
def test_a_seed_column_pairs_whatever_the_order_of_the_rows(cli, header, row):
    runs = [*(("old", *pair) for pair in enumerate(OLD)), *(("new", *pair) for pair in [*enumerate(NEW)][::-1])]
    text = "\r\n".join([header, *(row.format(*run) for run in runs)])
    Path("runs.csv").write_bytes((text.replace(".", ",") if ";" in header else text).encode())
    options = "runs.csv", "--by", "arm", "--value", "acc"
    paired = answer(cli, *options, "--seed-column", "seed", "--higher-is-better")
    assert paired["results"][1]["p"] == pytest.approx(stats.ttest_rel(NEW, OLD[:3]).pvalue)
    assert paired["results"][1]["verdict"] == "better" and "left out: 1" in paired["cautions"][0]
    said = cli("compare", *options, "--lower-is-better")[1]
    assert "Unpaired. Lower is better." in said and "--seed-column" in said and "worse" in said
    status, _, error = cli("compare", *options)
    assert status == 2 and "--higher-is-better or --lower-is-better" in error


@pytest.mark.parametrize("name", ["Accuracy", "eval/top1", "hellaswag", "lossless", "result", ""])
def test_a_name_that_does_not_say_needs_its_direction(name):
    with pytest.raises(InputError, match="Say which"):
        is_maximised(name, None, "")
    assert [is_maximised(name, given, "") for given in (True, False)] == [True, False]


@pytest.mark.parametrize("name", ["val_loss", "valLoss", "error rate", "Perplexity", "bits/byte", "NLL"])
def test_a_name_that_says_loss_is_better_when_lower(name):
    assert not is_maximised(name, None, "")


@pytest.mark.parametrize(
    ("pattern", "name"),
    [
        (r"loss \S+ acc (\S+)", "acc"),
        (r"acc=[\d.]+ val_loss:\s*([\d.]+)", "val_loss"),
        (r"step \d+ loss [\d.]+", "loss"),
        (r"(val|test) \d+ loss (?P<value>\S+) acc", "loss"),
        (r"(\S+) loss", ""),
    ],
)
def test_a_patterns_result_is_named_by_the_words_before_it(pattern, name):
    assert result_name(pattern) == name


def test_a_benchmark_is_not_taken_for_a_loss(cli):
    Path("r.csv").write_text("arm,hellaswag\nold,0.305\nold,0.306\nnew,0.405\nnew,0.404")
    assert cli("compare", "r.csv", "--by=arm", "--value=hellaswag")[0] == 2
    assert (
        answer(cli, "r.csv", "--by=arm", "--value=hellaswag", "--higher-is-better")["results"][1]["verdict"] == "better"
    )


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ("a,1,2", "seed 1 again"),
        ("A,2,2", "Spell them"),
        ("b,1,soon", "line 3"),
        ('b,1,"1,234"', "thousands"),
        (",1,2", "no arm"),
    ],
)
def test_an_ambiguous_table_is_refused(cli, row, said):
    Path("runs.csv").write_text(f"arm,seed,loss\na,1,1\n{row}\n")
    status, _, error = cli("compare", "runs.csv", "--by", "arm", "--value", "loss", "--seed-column", "seed")
    assert status == 2 and said in error


def test_log_files(cli):
    for name, values in ("old", OLD), ("new", NEW):
        for i, value in enumerate(values):
            Path(f"{name}{i}.log").write_text(f"step 1 val_loss:9\rstep 2 val_loss:\x1b[1m{value}\x1b[0m done\n")
    arms = "old=old*.log", "new=new*.log", "--pattern", r"val_loss:(\S+)"
    found = answer(cli, *arms)
    assert found["results"][1]["diff"] == pytest.approx(np.mean(NEW) - np.mean(OLD)) and not found["cautions"]
    Path("old9.log").write_text("step 1 val_loss:9\nKilled")
    assert "add the step to --pattern" in cli("compare", *arms)[2]
    arms = *arms[:-1], r"step (?P<step>\d+) val_loss:(\S+)"
    base, new = answer(cli, *arms)["results"]
    assert (base["loss_mean"], base["diverged"]) == (pytest.approx(np.mean(OLD)), 1)
    assert new["verdict"] == "no verdict" and new["reason"].startswith("old9.log ends at step 1 of 2")
    assert new["reason"] in " ".join(cli("compare", *arms)[1].split())
    assert "given twice" in cli("compare", "all=*.log", *arms)[2]


def write_logs(arm, values, steps, ending=""):
    for i, value in enumerate(values):
        lines = [f"step {step:,} | val loss {value + (steps[-1] - step) / 100}\n" for step in steps]
        Path(f"{arm}{i}.log").write_text("".join(lines) + ending)


BY_STEP, ARMS = r"--pattern=step (?P<step>\S+) .* loss (\S+)", ("old=old*.log", "new=new*.log")
CRASH = 'Traceback (most recent call last):\n  File "train.py", line 9\nOSError: no space\n'


@pytest.mark.parametrize("steps", [range(400, 2001, 400), range(499, 2000, 500), [2000]])
def test_finished_logs_count_however_often_they_evaluate(cli, steps):
    write_logs("old", OLD, range(20, 2001, 20))
    write_logs("new", NEW, steps)
    assert answer(cli, *ARMS, BY_STEP)["results"][1]["p"] == pytest.approx(
        stats.ttest_ind(NEW, OLD, equal_var=False)[1]
    )


@pytest.mark.parametrize(
    ("steps", "ending", "pattern", "said"),
    [
        (range(20, 1981, 20), "", BY_STEP, "ends at step 1,980 of 2,000"),
        (range(10, 1001, 10), "", BY_STEP, "ends at step 1,000 of 2,000"),  # with as many matches
        (range(10, 1001, 10), CRASH, r"--pattern=loss (\S+)", "ends in a traceback"),
    ],
)
def test_an_arm_whose_logs_end_early_gets_no_verdict(cli, steps, ending, pattern, said):
    write_logs("old", OLD, range(20, 2001, 20))
    write_logs("new", NEW, steps, ending)
    new = answer(cli, *ARMS, pattern)["results"][1]
    assert new["verdict"] == "no verdict" and said in new["reason"]


def test_a_crash_after_the_last_step_is_only_mentioned(cli):
    write_logs("old", OLD, [100, 200])
    write_logs("new", NEW, [100, 200], CRASH)
    found = answer(cli, *ARMS, BY_STEP)
    assert found["results"][1]["n"] == len(NEW) and "new0.log ends in a traceback." in found["cautions"]
    write_logs("new", NEW, [100], CRASH + "step 200 | val loss 1\n")  # it was restarted
    assert not answer(cli, *ARMS, r"--pattern=loss (\S+)")["cautions"]


@pytest.mark.parametrize("suffix", ["", ".gz", ".zst"])
def test_the_limit_on_a_log_is_on_its_text(cli, monkeypatch, suffix):
    monkeypatch.setattr("mini_transformer.data.text.MAX_LOG_BYTES", 2**20)
    with pyarrow.output_stream(name := f"a.log{suffix}") as file:  # which compresses by the suffix
        file.write(b"step 1 loss 2.5\n" * 2**17)
    for command in ("diagnose", name), ("compare", f"a={name}", r"--pattern=loss (\S+)"):
        status, _, error = cli(*command)
        assert status == 2 and "past the limit of 1 MB" in error


@pytest.mark.parametrize(
    ("pattern", "output", "value"),
    [
        (r"loss ([\d.]+)", "loss 4\nloss 3.5e-01", 0.35),
        (r"loss (\S+)", "loss 3.25, and so on", 3.25),
        (r"step \d+ loss [\d.]+", "step 10 loss 3.25.", 3.25),
        (r"step \d+ loss ([\d.]+)", "step 10 loss 3.25\nstep 20 loss NaN", np.nan),
        (r"step +\d+ loss ([\d.]+)", "step  900 loss 2.9\nstep 1000 loss nan", np.nan),
        (r"loss (\d+\.\d{4})", "loss 2.9000\nloss   -nan", np.nan),
        (r"(?P<value>[\d.]+) val", "2.9 val\ninf val", np.nan),
        (r"loss ([\d.]+)", "loss nan", np.nan),
        (r"\bloss=([\d.]+)", "loss=2.9 best_val_loss=inf", 2.9),
        (r"loss=([\d.]+)", "loss=nan\nloss=2.9\nnorm=inf", 2.9),
        (r"norm=[\d.]+ loss=([\d.]+)", "norm=1.0 loss=2.9\nnorm=inf loss=7.5", 7.5),
        (r"loss (\S+) at (?P<step>\d+)", "loss 2.5 at 100", 2.5),
        (r"step (?P<step>\d+) loss [\d.]+", "step 10 loss 2.5\nstep 20 loss nan", np.nan),
        (r"(val|test) (?P<value>\S+)$", "val 1\ntest -2\ninfo", -2),
    ],
)
def test_the_last_match_is_read_whole(pattern, output, value):
    assert last_number(compile_pattern(pattern, ""), output).value == pytest.approx(value, nan_ok=True)


def test_a_total_row_is_named_even_on_an_ascii_terminal():
    Path("r.csv").write_text("arm,loss\na,1\na,2\nb,3\nb,5\nΣ,11\n", "utf-8")
    out = finish(start("compare", "r.csv", "--by=arm", "--value=loss", PYTHONIOENCODING="ascii"))
    assert r"\u03a3 has only one run" in out and "+2.5000" in out


def compared(cli, *args):
    status, out, error = cli("compare", *args, "--json")
    assert status == 0, error
    return {row["variant"]: (row["n"], row["loss_mean"]) for row in json.loads(out)["results"]}


def test_each_further_column_splits_the_arms(cli):
    cells = [(act, norm, 10 * i + j) for i, act in enumerate("ab") for j, norm in enumerate("xy")]
    lines = [f"{act},{norm},{loss + step}" for act, norm, loss in cells for step in (1, 2)]
    Path("r.csv").write_text("\n".join(["act,norm,loss", *lines]))
    found = compared(cli, "r.csv", "--by=act", "--by=norm", "--value=loss")
    assert found == {f"{act} {norm}": (2, loss + 1.5) for act, norm, loss in cells}
    assert "given twice" in cli("compare", "r.csv", "--by=act", "--value=loss", "--value=norm")[2]


@pytest.mark.parametrize("paired", [[], ["--seed-column=seed"]])
@pytest.mark.parametrize(("unit", "shown"), [(1e-5, "+2.0333e-05"), (1e100, "+2.0333e+100"), (1e-14, "+2.0333e-14")])
def test_results_of_any_size(cli, paired, unit, shown):
    values = {"a": [3.0, 3.1, 3.2], "b": [5.0, 5.2, 5.2]}
    lines = [f"{arm},{seed},{value * unit}" for arm in values for seed, value in enumerate(values[arm])]
    Path("r.csv").write_text("\n".join(["arm,seed,loss", *lines]))
    status, out, _ = cli("compare", "r.csv", "--by=arm", "--value=loss", *paired)
    assert status == 0 and shown in out and "worse" in out


def test_a_small_gap_between_large_results_shows_its_digits(cli):
    Path("r.csv").write_text("arm,loss\na,3.000001\na,3.000002\nb,3.000031\nb,3.000032")
    assert "+0.000030" in cli("compare", "r.csv", "--by=arm", "--value=loss")[1]


def test_limits():
    with pytest.raises(InputError, match="1,000 arms, and the limit is 100"):
        compare({str(i): [1, 2] for i in range(1000)}, "0")
    with pytest.raises(InputError, match="limits of its size"):
        compare({"a": [1, 2], "b": [1, 1e300]}, "a")
