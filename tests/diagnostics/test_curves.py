import json
from pathlib import Path

import pytest

from helpers import run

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
    "gaps": table("_step,val_loss,train_loss", "{0},,{1}\n{0},9,\n,,") + "1,,NaN\n2,,inf\n",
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
        ("step,a - loss,b - loss\n1,2,3\n", "--loss-column"),
        ("step,accuracy\n1,2\n", "'accuracy'"),
        ("step;loss\n1;2,5\n", "line 2"),
        ("step,loss\n", "no losses"),
    ],
)
def test_a_csv_that_cannot_be_read(cli, content, said):
    Path("a.csv").write_text(content)
    status, _, error = cli("diagnose", "a.csv")
    assert status == 2 and said in error


def test_named_columns_and_the_plot(cli):
    Path("a.csv").write_text(table("t,nll", "{},{}"))
    assert "Spike at steps 600 to 657" in cli("diagnose", "a.csv", "--step-column=t", "--loss-column=nll")[1]
    assert Path("a.csv.diagnosis.png").read_bytes().startswith(b"\x89PNG")


def test_a_run_and_its_losses_as_csv_agree(make, cli):
    folder = run(make("optim.lr=0", "train.steps=150", "train.eval_every=0"))
    Path("a.csv").write_text("step,loss,lr\n" + "".join("{step},{loss},{lr}\n".format(**row) for row in folder.metrics))
    assert json.loads(cli("diagnose", folder.path, "--json")[1]) == json.loads(cli("diagnose", "a.csv", "--json")[1])
    assert [(event["kind"], event["cause"]) for event in folder.events] == [("plateau", "stall")]
