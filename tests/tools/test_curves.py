import json
import re
from pathlib import Path
from unittest.mock import ANY

import pytest

from helpers import run, shared
from mini_transformer import InputError
from mini_transformer.tools.diagnose import Asked, read_curve

LOSSES = {
    step: round(2 + 20 / step**0.5 + 0.01 * (step * 7 % 5) + 3 * (600 <= step < 660), 4) for step in range(3, 1200, 3)
}


def table(header, row):
    return header + "\n" + "".join(row.format(step, loss) + "\n" for step, loss in LOSSES.items())


CLEAN = table("step,loss", "{},{}")
SAVED = {
    "windows": "\ufeff" + table(" Step ; LOSS ", "{};{}").replace("\n", "\r\n"),
    "wandb": table(
        '"Step","run-1 - train/loss","run-1 - train/loss__MIN","run-1 - train/loss__MAX"', '"{0}","{1}","{1}","{1}"'
    ),
    "tensorboard": table("Wall time,Step,Value", "1.7e9,{},{}"),
    "the only candidate": table("updates,smoothed_nll,accuracy", "{},{},0.5"),
    "gaps": table("_step,val_loss,train_loss", "{0},,{1}\n{0},9,\n,,") + "1,,NaN\n2,,inf\n",
    "trailing separator": table("step,loss,", "{},{},"),
    "decimal commas": table("step;loss", "{};{}").replace(".", ","),
    "scale and rate": table("step,loss_scale,lr,train_loss_epoch,train_loss_step", "{0},65536,0.1,,{1}"),
    "global step": table("_step,trainer/global_step,train/loss", "7,{},{}"),
    "long": table("step,tag,value", "{0},train/loss,{1}\n{0},lr,0.1"),
    "phases": table("step,phase,loss", "{0},train,{1}\n{0},eval,1.0"),
    "epochs": "epoch,step,loss\n" + "".join(f"{s // 300},{s % 300},{y}\n" for s, y in LOSSES.items()),
    "stray quotes": table("step,loss,note", "{},{},").replace(",\n300,", ',"a\n300,').replace(",\n900,", ',b"\n900,'),
    "restarted": CLEAN[: CLEAN.index("\n300,")]
    + "\n300,9\n301,9\n1500,nan\nstep,loss"
    + CLEAN[CLEAN.index("\n150,") :],
    "backwards": "step,loss\n" + "".join(reversed(CLEAN.splitlines(keepends=True)[1:])),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_csv_as_tools_save_it(cli, name):
    Path("clean.csv").write_text(CLEAN)
    Path("saved.csv").write_bytes(SAVED[name].encode())
    status, out, _ = cli("diagnose", "saved.csv", "--json")
    assert status == 0 and out == cli("diagnose", "clean.csv", "--json")[1]
    assert [(event["kind"], event["step"], event["end_step"]) for event in json.loads(out)] == [("spike", 600, 657)]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("step,a - loss,b - loss\n1,2,3\n2,2,3\n", "--loss-column"),
        ("step,accuracy\n1,2\n", "'accuracy'"),
        ("step;loss\n1,000;2,5\n", "line 2"),
        ("step,loss_scale\n1,2\n", "--loss-column"),
        ("Wall time,Step,Value\n1,1,0.0003\n2,2,0.0002\n", "--loss-column"),
        ("Wall time,Step,Value\n1,1,0.3\n2,2,0.9\n", "--loss-column"),
        ("step,aux_loss,main_loss\n1,1,3\n2,1,2\n", "'aux_loss', 'main_loss'. Name one with --loss-column"),
        ("batch,updates,loss\n1,1,3\n2,2,2\n", "'batch', 'updates'. Name one with --step-column"),
        ("0,10.5\n1,8.5\n", "no header"),
        ("run,step,loss\na,1,3\na,2,2\nb,1,3\nb,2,2\n", "several runs"),
        (table("who,step,loss", "a,{0},{1}\nb,{0},1"), "several runs"),
        ('step,loss,note\n1,2,"a\n2,1,\n', "stray quote"),
        ("step,loss\n", "no losses"),
    ],
)
def test_a_csv_that_cannot_be_read(cli, content, said):
    Path("a.csv").write_text(content)
    status, _, error = cli("diagnose", "a.csv")
    assert status == 2 and said in error


PRINTED = {
    "nanogpt.log": table("start, with lr 0.1", "iter {}: loss {}, time 41.0ms, mfu 3.1%"),
    "megatron.out": table("", " iteration  {:,}/ 5000 | learning rate: 3.0E-04 | lm loss: {:.6E} | loss scale: 1.0 |"),
    "logger.txt": table("", "2026-01-01 12:00:01 \x1b[32mINFO\x1b[0m step={0} loss={1}\n[eval] step={0} loss=1.0"),
    "dicts.log": table("", "{{'loss': '{1}', 'grad_norm': 1.0, 'step': {0}}}"),
    "two_lines.log": table("", "step {}\n  train loss: {}"),
    "nested.jsonl": table("", '{{"step": {}, "train": {{"loss": {}}}}}') + '{"step": 12',
    "ckpt/trainer_state.json": json.dumps(
        {"log_history": [*({"loss": y, "step": s} for s, y in LOSSES.items()), {"train_loss": 3, "step": 1197}]},
        indent=2,
    ),
}


@pytest.mark.parametrize("name", PRINTED)
def test_logs_that_are_not_tables_and_the_folder_of_one(cli, name):
    path = Path("logs", name)
    path.parent.mkdir(parents=True)
    path.write_text(PRINTED[name])
    Path("logs/config.json").write_text('{"layers": 2}')
    for source in path, "logs":
        status, out, said = cli("diagnose", source, "--json")
        assert status == 0 and [(e["kind"], e["step"], e["end_step"]) for e in json.loads(out)] == [("spike", 600, 657)]
        assert re.search(r"loss from (train |lm |train/)?loss", said) and "Rows left out" in said
    Path("logs/other.csv").write_text(CLEAN)
    assert "several logs" in cli("diagnose", "logs")[2]


def test_tensorboards_events_are_refused_by_name(cli):
    Path("events.out.tfevents.0").write_bytes(b"\x18\0\0\0brain.Event:2")
    assert all(
        "Export the loss from TensorBoard" in cli("diagnose", source)[2] for source in (".", "events.out.tfevents.0")
    )


def test_a_plot_as_pdf_or_into_a_folder(cli):
    Path("a.csv").write_text(CLEAN)
    Path("plots").mkdir()
    assert cli("diagnose", "a.csv", "--plot=x.pdf")[0] == cli("diagnose", "a.csv", "--plot=plots")[0] == 0
    assert Path("x.pdf").read_bytes().startswith(b"%PDF") and Path("plots/a.csv.diagnosis.png").exists()
    assert cli("diagnose", "a.csv", "--plot=a.csv")[0] == 2 and Path("a.csv").read_text() == CLEAN


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((name, [("spike", 200)]) for name in ("console.log", "log.jsonl", "ckpt", "lightning")),
        *((name, [("spike", 200)]) for name in ("epoch_steps.csv", "long_form.csv", "stray_quote.csv")),
        ("wandb_history.csv", [("spike", 10_050)]),
        ("overfit.csv", [("overfit", 2000)]),
        ("zero_loss.csv", [("diverged", 250)]),
        ("spike_after_spike.csv", [("spike", 300), ("spike", 421)]),
        *((name, []) for name in ("drift_plateau.csv", "restart.csv")),
    ],
)
def test_the_shared_cases(cli, name, expected):
    events = json.loads(cli("diagnose", shared(f"cases/{name}"), "--json")[1])
    assert [(event["kind"], event["step"]) for event in events if event["kind"] != "outlier"] == expected


def test_named_columns_and_the_plot(cli):
    Path("a.csv").write_text(table("t,nll", "{},{}"))
    assert "Spike at steps 600 to 657" in cli("diagnose", "a.csv", "--step-column=t", "--loss-column=nll")[1]
    assert Path("a.csv.diagnosis.png").read_bytes().startswith(b"\x89PNG")


def test_a_run_and_its_losses_as_csv_agree(make, cli):
    folder = run(make("optim.lr=0", "train.steps=150", "train.eval_every=0"))
    Path("a.csv").write_text("step,loss,lr\n" + "".join("{step},{loss},{lr}\n".format(**row) for row in folder.metrics))
    assert json.loads(cli("diagnose", folder.path, "--json")[1]) == json.loads(cli("diagnose", "a.csv", "--json")[1])
    assert [(event["kind"], event["cause"]) for event in folder.events] == [("plateau", "stall")]


def read(text, name="a.log", **asked):
    Path(name).write_text(text)
    return read_curve(Path(name), Asked(**asked))


def test_a_later_stage_is_another_run_and_either_can_be_chosen(cli):
    first = table("", "step {} | loss: {}") + "step 1197 | val loss: 2.5\n"
    second = "step 0 | val loss: 1.7\n" + "".join(f"Step {step}/60 | loss: {1.6 - step / 300}\n" for step in range(60))
    one, two = (read(first + second, run=number) for number in (1, 2))
    assert (list(one.steps), list(one.val_loss)) == (list(LOSSES), [2.5])
    assert (list(two.steps), list(two.val_loss)) == (list(range(60)), [1.7])
    status, _, error = cli("diagnose", "a.log")
    assert status == 2 and "--run" in error and "steps 3 to 1,197" in error and "steps 0 to 59" in error
    assert "no run 3" in cli("diagnose", "a.log", "--run=3")[2]


def test_two_runs_from_scratch_differ_from_a_restart_by_their_losses():
    again = CLEAN.partition("\n")[2]
    assert list(read(CLEAN[: CLEAN.index("\n900,") + 1] + again, "a.csv").steps) == list(LOSSES)
    with pytest.raises(InputError, match="several runs"):
        read(CLEAN + "".join(f"{step},{loss + min(step / 200, 1)}\n" for step, loss in LOSSES.items()), "a.csv")


@pytest.mark.parametrize(
    "banner", ["total optimization steps = 2,000", "save steps: 50\nlr = 0.1", "resume step 0, lr 0.1"]
)
def test_a_setting_is_not_a_series(banner):
    losses = "".join(f"{{'loss': {loss}}}\n" for loss in LOSSES.values())
    curve = read(f"{banner}\n{banner}\n{losses}")
    assert list(curve.steps) == list(range(1, len(LOSSES) + 1)) and curve.lr is None
    curve = read(table(banner, "iteration {0} | loss {1} | learning rate: {0}e-6"))
    assert list(curve.steps) == list(LOSSES) and curve.lr == pytest.approx(curve.steps * 1e-6)


@pytest.mark.parametrize("nest", [lambda step, loss: loss, lambda step, loss: {"loss": loss}])
def test_a_key_for_each_step_is_refused_however_many_there_are(nest):
    with pytest.raises(InputError, match="Give each step a row"):
        read(json.dumps({"lm loss": {step: nest(step, 3.0) for step in range(20_000)}}), "a.json")


def test_a_pattern_reads_any_console_format_and_refusals_point_to_it(cli):
    Path("a.log").write_text(table("", "<{0}> {1} T\n<{0}> 9.5 V"))
    assert "--pattern" in cli("diagnose", "a.log")[2]
    status, out, said = cli(
        "diagnose", "a.log", "--json", r"--pattern=<(?P<step>\d+)> ((?P<loss>\S+) T|(?P<val_loss>\S+) V)"
    )
    assert status == 0 and [(e["kind"], e["step"]) for e in json.loads(out)] == [("spike", 600)]
    assert "validation loss from val_loss" in said
    for pattern, reason in ("(", "not a regular"), ("(?P<los>.)", "needs a group"), ("x(?P<loss>.)", "No line"):
        assert reason in cli("diagnose", "a.log", "--pattern", pattern)[2]


def test_named_columns_find_their_header_and_their_validation_loss():
    curve = read(table("trial\tbits\tremark", "{}\t{}\twider, lower loss"), "a.tsv", step="trial", loss="bits")
    assert list(curve.steps) == list(LOSSES)
    curve = read(table("", "{0} train {1}\n{0} val 9"), loss="train", val="val")
    assert list(curve.steps) == list(curve.val_steps) == list(LOSSES)


@pytest.mark.parametrize(
    ("name", "asked", "expected"),
    [
        ("two_stages.log", {"run": 1}, [("spike", 200, None)]),
        ("banner_steps.log", {}, [("spike", 120, None)]),
        ("lr_in_banner.log", {}, [("plateau", ANY, None)]),
        ("lr_twice.log", {}, [("plateau", ANY, "schedule")]),
        ("bare_step.txt", {"loss": "train"}, [("spike", 2400, None)]),
        ("sparse_overfit.csv", {}, [("overfit", 1500, None)]),
        ("notes_column.tsv", {"loss": "bits", "step": "trial"}, []),
        ("spike_on_a_shelf.csv", {}, [("spike", 309, None), ("spike", 650, None)]),
    ],
)
def test_the_shared_logs(name, asked, expected):
    events = read_curve(shared(f"cases/logs/{name}"), Asked(**asked)).events
    assert [(e["kind"], e["step"], e.get("cause")) for e in events if e["kind"] != "outlier"] == expected


def logged(lines, **asked):
    Path("train.log").write_text("\n".join(lines))
    return read_curve(Path("train.log"), Asked(**asked))


def test_seeds_that_follow_one_another_are_not_restarts():
    def seed(number, ends_in=None):
        losses = [2 + 3 * 0.9**i + 0.003 * ((i + number) % 3) for i in range(40)]
        return [f"step {i} loss {ends_in if ends_in and i > 29 else loss}" for i, loss in enumerate(losses)]

    lines = [*seed(0, ends_in="nan"), *seed(1), *seed(2)]
    with pytest.raises(InputError, match="from 1 to 3"):
        logged(lines)
    assert [event["kind"] for event in logged(lines, run=1).events] == ["diverged"]


@pytest.mark.parametrize(("name", "asked"), [("validation bpb", None), ("val_nll", None), ("heldout", "heldout")])
def test_overfitting_in_nine_rows_under_any_name(name, asked):
    values = [4.0, 3.1, 2.6, 2.3, 2.15, 2.1, 2.15, 2.24, 2.35]
    curve = logged(
        [f"step {100 * i} loss {4 * 0.8**i:.3f} {name} {value}" for i, value in enumerate(values)], val=asked
    )
    assert [(event["kind"], event["step"]) for event in curve.events] == [("overfit", 500)]


def test_validation_that_was_not_read_is_named():
    curve = logged([f"step {i} loss {4 - i / 10} val_metric {i}" for i in range(9)])
    assert "If 'val_metric' is a validation loss" in " ".join(curve.notes)


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ("", "since no validation loss was found"),
        ("val_acc=0.3 epoch=1", "since no validation loss was found"),
        ("hol=3 eval=0.2 eval_accuracy=0.2", "If 'hol' or 'eval' is a validation loss"),
        ("val_loss_per_token=3", "If 'val_loss_per_token' is"),
        ("val_nll=3 test_bpb=1", "If 'val_nll' or 'test_bpb' is"),
        ("val_loss=nan", "Overfitting was not looked for"),
        ("val_loss=3", "validation loss from val_loss"),
    ],
)
def test_it_always_says_which_validation_it_read(more, said):
    assert said in " ".join(logged([f"step={i} loss={4 - i / 10} {more}" for i in range(9)]).notes)


def test_each_run_of_a_log_has_its_own_name_for_validation():
    def one_run(name, start):
        return [
            line for i in range(9) for line in (f"step {i} | loss: {start - i / 10}", f"step {i} | {name}: {9 - i}")
        ]

    lines = [*one_run("validation bpc", 4), *one_run("validation loss", 6)]
    for number, name in enumerate(["validation bpc", "validation loss"], 1):
        curve = logged(lines, run=number)
        assert f"validation loss from {name}" in curve.notes[0] and list(curve.val_loss) == list(range(9, 0, -1))


def test_echoed_code_and_a_log_with_only_validation():
    echoed = ['print(f"{spent / step:.1f}")', *(f"option_{i} = {i}" for i in range(40))]
    curve = logged([*echoed, *(f"step:{i} val_loss:{4 - i / 8}" for i in range(9))])
    assert list(curve.loss) == [4 - i / 8 for i in range(9)] and not curve.events


def test_a_ledger_of_experiments_is_no_curve():
    with pytest.raises(InputError, match="separate experiments"):
        logged(["commit,loss", "a1b2c3d,1.0", "383abb4,0.9", "ffe0012,0.95", "0be77aa,0"])


def test_a_runs_picture_goes_into_its_folder_and_leaves_with_the_run(cli, make):
    run(make("run_dir=r"))
    assert cli("diagnose", "r")[0] == 0 and list(Path().rglob("*diagnosis.png")) == [Path("r/diagnosis.png")]
    run(make("run_dir=r", "overwrite=true", "train.steps=1"))
    assert not Path("r/diagnosis.png").exists()
