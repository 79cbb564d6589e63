"""Another trainer's stored results are reused only while it still gives them."""

import os
from pathlib import Path

import pytest

from mini_transformer import InputError, run_study

# Its result is a helper's number for the arm, plus a little for the seed. It also leaves an output in its folder.
TRAINER = """#!/bin/sh
echo "$1 $2" >> "$CALLS".calls
echo "$2" > last-seed
base=$({reads} 2>/dev/null)
[ "$1" = old ] && base=3.0
echo "loss ${{base:-2.5}}$2{noise}"
"""
STUDY = "study.pattern=loss (.*)", "study.variants=[old,new]", "study.seeds=3", "study.report=false"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for folder in "project", "elsewhere", "bin":
        (tmp_path / folder).mkdir()
    monkeypatch.chdir("project")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CALLS", f"{tmp_path}-log")  # a file that the script named would be watched


def program(path, text):
    Path(path).write_text(text)
    Path(path).chmod(0o755)


def study(command="./train.sh {variant} {seed}", *more):
    """The verdict, and how often the trainer was called."""
    log = Path(os.environ["CALLS"] + ".calls")
    log.write_text("")
    found = run_study([*STUDY, f"study.command={command}", *more])
    return found and found.results[1]["verdict"], len(log.read_text().splitlines())


@pytest.mark.parametrize(
    ("trainer", "command", "reads", "edited"),
    [
        ("train.sh", "./train.sh {variant} {seed}", "sh helper.sh", "helper.sh"),
        ("train.sh", "./train.sh {variant} {seed}", "sh $(echo ./*.conf)", "made-later.conf"),
        ("train.sh", "./train.sh {variant} {seed}", "helper", "../bin/helper"),
        ("train.sh", "./train.sh {variant} {seed} --data=../elsewhere", 'sh "${3#*=}"/x', "../elsewhere/x"),
        ("../elsewhere/t.sh", "sh -c '../elsewhere/t.sh {variant} {seed}'", "sh ${0%/*}/h", "../elsewhere/h"),
        ("../elsewhere/t.sh", "env -C ../elsewhere ./t.sh {variant} {seed}", "sh h", "../elsewhere/h"),
    ],
)
def test_an_edit_anywhere_retrains_the_arm_that_it_changes(trainer, command, reads, edited):
    program(trainer, TRAINER.format(reads=reads, noise=""))
    assert [study(command), study(command)] == [("better", 6), ("better", 0)]
    program(edited, "#!/bin/sh\necho 3.5")
    assert [study(command), study(command)] == [("worse", 2 + 3), ("worse", 0)]


def test_a_variable_is_watched_and_a_harmless_edit_costs_one_run_for_each_arm(monkeypatch, capsys):
    program("train.sh", TRAINER.format(reads="echo $BASE", noise=""))
    assert study() == ("better", 6)
    Path("notes.md").write_text("An idea")
    assert study("./train.sh {variant} {seed}", "study.dry_run=true") == (None, 0)
    assert "would be made again" in capsys.readouterr().out
    assert [study(), study()] == [("better", 2), ("better", 0)]
    monkeypatch.setenv("BASE", "3.5")
    assert study() == ("worse", 5)


def test_a_trainer_that_no_longer_runs_gives_no_verdict_and_loses_nothing():
    command, works = "sh -c './train.sh {variant} {seed}'", TRAINER.format(reads="true", noise="")
    program("train.sh", works)
    study(command)
    program("train.sh", "#!/bin/sh\nexit 1")
    with pytest.raises(InputError, match="cannot be proved: its command ended with status 1"):
        study(command)
    program("train.sh", works)
    assert study(command) == ("better", 2)


def test_a_noisy_trainer_need_only_agree_within_its_noise():
    program("train.sh", TRAINER.format(reads="sh helper.sh", noise='00$(wc -l < "$CALLS".calls)1'))
    assert study() == ("better", 6)
    Path("helper.sh").write_text("echo 2.5")
    Path(os.environ["CALLS"] + ".calls").write_text("\n" * 3)  # so that the noise is another
    run_study([*STUDY, "study.command=./train.sh {variant} {seed}"])
    assert len(Path(os.environ["CALLS"] + ".calls").read_text().splitlines()) == 3 + 4
    Path("helper.sh").write_text("echo 3.5")
    assert study()[0] == "worse"


def test_a_change_far_below_the_noise_of_the_seeds_is_found_in_a_deterministic_trainer():
    program("train.sh", TRAINER.format(reads="true", noise="$(cat digits)"))
    Path("digits").write_text("001")
    study()
    Path("digits").write_text("002")
    assert study() == ("better", 4 + 6)


def test_an_edit_during_the_study_is_caught_at_its_end():
    Path("helper.sh").write_text("echo 2.5")
    edit = '[ "$1$2" = new2 ] && echo "echo 3.5" > helper.sh; true'
    program("train.sh", TRAINER.format(reads="sh helper.sh", noise="") + edit)
    with pytest.raises(InputError, match="helper.sh was edited during the study, and the results of new changed"):
        study()
    assert study()[0] == "worse"
