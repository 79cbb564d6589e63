"""A study of another trainer, which here is a shell script with a known answer."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from helpers import finish, rows, start, wait_for
from mini_transformer import InputError, load_study, run_custom_study, run_study
from mini_transformer.report.methods import methods as write_methods
from mini_transformer.storage.folder import RunFolder
from mini_transformer.study.commands import split_command

TRAINER = r"""#!/bin/sh
echo "$1|$2|$3" >> "$PWD.calls"
[ -e "$PWD.hang-$1-$3" ] && { sleep 600 & echo $! > sleeper; wait; }
echo "val loss 9.9"
[ -e "crash-$1-$3" ] && { echo "CUDA is on fire"; exit 7; }
[ -e "crash-$2" ] && exit 7
[ -e "do-$1-$2" ] && . "./do-$1-$2"
[ -e "lucky-$1" ] && [ "$3" -le 3 ] && { echo "val loss 1.00$3"; exit 0; }
[ -e "nan-$1-$3" ] && { echo "val loss nan"; exit 0; }
[ -e "mute-$1-$3" ] && { echo "all is well"; exit 0; }
awk -v lr="$2" -v seed="$3" -v n="${#1}" \
  'BEGIN { printf "val loss %.9e\n", 3 + 0.03 * (log(lr / 0.025) / log(2))^2 - 0.02 * n + 0.003 * sin(seed * n + 1) }'
"""
COMMAND = "study.command=./train.sh {variant} {lr} {seed}", r"study.pattern=val loss ([\d.]+)"
STUDY = *COMMAND, "study.variants=[old,newer]", "study.lrs=0.02", "study.seeds=3", "study.report=false"


@pytest.fixture(autouse=True)
def trainer():
    Path("train.sh").write_text(TRAINER)
    Path("train.sh").chmod(0o755)


def beside(name):
    return Path(f"{os.getcwd()}.{name}")


def calls():
    made = beside("calls").read_text().splitlines() if beside("calls").exists() else []
    beside("calls").write_text("")
    return made


def test_it_is_the_design_of_a_custom_study_and_imports_no_torch():
    def train(variant, lr, seed):
        return float(subprocess.check_output(["./train.sh", variant, str(lr), str(seed)]).split()[-1])

    expected = run_custom_study(train, ["old", "newer"], [0.01, 0.02, 0.04], seeds=3, replicate=True)["newer"]
    wanted = sorted(calls())
    settings = [*STUDY, "study.lrs=[0.01,0.02,0.04]", "study.replicate=true", "study.report=true", "study.dir=s"]
    code = f"import sys, mini_transformer.cli as c; c.main({['study', '--json', *settings]})"
    code += "; assert 'torch' not in sys.modules"
    answer = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    row = answer["results"][1]
    assert sorted(calls()) == wanted and list(row) == list(rows("s/results.csv")[0])
    assert (row["verdict"], row["low"], row["first_diff"]) == ("better", expected.low, expected.first.diff)
    assert "sizes were not matched" in answer["cautions"][0] and row["params"] is None
    assert "on fresh seeds" in Path("s/report.html").read_text() and Path("s/figures/forest.png").exists()


def test_a_name_stays_one_argument_and_an_arm_may_have_its_own_command():
    name = "a b; $(touch owned) {seed}"
    arms = {"old": None, name: None, "own": {"command": ["./train.sh", "x y", "0.025", "{seed}"]}}
    Path("s.yaml").write_text(json.dumps({"variants": arms}))
    found = run_study(["study=s.yaml", *STUDY[:2], *STUDY[3:], "study.higher_is_better=true"])
    assert {f"{name}|0.02|1", "x y|0.025|3"} < set(calls()) and not Path("owned").exists()
    assert (found.results[1]["verdict"], found.results[2]["lr"]) == ("worse", None) and found.results[1]["diff"] < 0


def test_a_run_is_reused_only_while_its_files_are_unchanged():
    Path("helper.txt").write_text("1")
    settings = [*STUDY, "study.files=[helper.txt]"]
    counts = []
    for change in None, None, "train.sh", "helper.txt":
        if change:
            Path(change).write_text(Path(change).read_text() + "\n")
        found = run_study(settings)
        counts.append(len(calls()))
    assert counts == [6, 2, 6 + 6, 6 + 6]  # after an edit, the winner is a new challenger, and is replicated
    assert not (found.folder / "report.html").exists()
    assert "val loss 9.9" in (found.trials[0].folder.path / "output.log").read_text()


def test_a_stored_run_must_give_its_result_exactly(capsys):
    Path("outer.sh").write_text('./train.sh "$@"')
    settings = [*STUDY, "study.command=sh outer.sh {variant} {lr} {seed}"]
    first = run_study(settings)
    Path("train.sh").write_text(TRAINER.replace("0.02 * n", "0.020001 * n"))  # far below the noise of the seeds
    with pytest.raises(InputError, match="new study.dir.*reuse=any_code"):
        run_study(settings)
    calls()
    accepted = run_study([*settings, "reuse=any_code"])
    assert accepted.results == first.results and not calls() and "reuse=any_code" in write_methods(accepted)
    assert run_study([*settings, "study.dir=fresh"]).results != first.results


def test_a_trainer_that_no_longer_runs_gives_no_verdict_and_loses_nothing():
    Path("outer.sh").write_text('./train.sh "$@"')
    settings = [*STUDY, "study.command=sh outer.sh {variant} {lr} {seed}"]
    first = run_study(settings)
    Path("crash-0.02").touch()
    with pytest.raises(InputError, match="repeated to check its stored result, and failed"):
        run_study(settings)
    Path("crash-0.02").unlink()
    assert run_study(settings).runs == first.runs


def test_an_edit_to_a_named_file_is_announced_and_may_be_accepted(capsys):
    first = run_study(STUDY)
    Path("train.sh").write_text(TRAINER + "# a comment\n")
    run_study([*STUDY, "study.dry_run=true"])
    assert "other code made: 6, since ./train.sh has changed" in capsys.readouterr().out
    assert run_study([*STUDY, "reuse=any_code"]).runs == first.runs


@pytest.mark.parametrize(
    ("fault", "status", "shown"), [("crash", 2, "on fire"), ("nan", 0, "nan"), ("mute", 2, "well")]
)
def test_a_lost_seed_counts_against_its_arm(cli, fault, status, shown):
    Path(f"{fault}-newer-2").touch()
    pattern = [r"study.pattern=loss (\S+e\S+)"] if fault == "mute" else []
    code, out, error = cli("study", *STUDY, *pattern, "--json")
    row = json.loads(out)["results"][1]
    assert (code, row["verdict"], row["n"]) == (status, "inconclusive", 2) and shown in error


def test_a_stop_ends_the_children_and_a_repeat_runs_only_what_is_missing():
    beside("hang-newer-2").touch()
    process = start("study", *STUDY)
    wait_for(lambda: Path("sleeper").exists() and Path("sleeper").read_text(), process)
    sleeper = psutil.Process(int(Path("sleeper").read_text()))
    os.kill(process.pid, signal.SIGTERM)
    finish(process, 128 + signal.SIGTERM)
    assert not sleeper.is_running() or sleeper.status() == psutil.STATUS_ZOMBIE
    beside("hang-newer-2").unlink()
    assert len(calls()) == 4 and run_study(STUDY).results[1]["verdict"] == "better"
    assert calls()[2:] == ["newer|0.02|2", "old|0.02|3", "newer|0.02|3"]  # after one stored run of each arm


def test_a_trainer_does_not_outlive_a_worker_that_is_killed():
    beside("hang-newer-2").touch()
    process = start("study", *STUDY)
    wait_for(lambda: Path("sleeper").exists() and Path("sleeper").read_text(), process)
    sleeper = psutil.Process(int(Path("sleeper").read_text()))
    sleeper.parent().parent().kill()
    assert "ended with status -9" in finish(process, 2)
    assert not sleeper.is_running() or sleeper.status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("python", ["", "-E"])  # the second ignores PYTHONUNBUFFERED, as a program in C does
def test_output_is_kept_in_the_order_that_it_was_printed(monkeypatch, python):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    Path("both.py").write_text("import sys\nprint('val loss 9.9')\nprint('val loss 2.5', file=sys.stderr)")
    found = run_study([*STUDY, f"study.command={sys.executable} -S {python} both.py {{lr}}", "study.seeds=1"])
    assert (found.trials[0].folder.path / "output.log").read_text() == "val loss 9.9\nval loss 2.5\n"


def test_a_log_that_cannot_be_written_is_no_result():
    folder = run_study(STUDY).trials[-1].folder.path
    (folder / "result.json").unlink()
    (folder / "output.log").unlink()
    (folder / "output.log").symlink_to("/dev/full")
    with pytest.raises(InputError, match="Runs that failed: 1"):
        run_study(STUDY)
    assert not (folder / "result.json").exists() and "No space left" in RunFolder(folder).failure


def test_one_error_is_shown_once(cli):
    Path("train.sh").write_text("#!/bin/sh\necho No module named nothing; exit 1")
    status, out, _ = cli("study", *STUDY)
    assert status == 2 and out.split("Variant")[0].count("No module named") == 1 and out.count("failed, as old") == 5


NAMES = ["off", "3.10", "1e-3", "010", "0.9,0.95", "null"]


@pytest.mark.parametrize("where", ["file", "command line"])
def test_names_and_arguments_arrive_as_typed(where):
    Path("train.sh").write_text('#!/bin/sh\n{ printf "%s|" "$@"; echo; } >> "$PWD.calls"; echo val loss 1')
    names, command = '[off, 3.10, 1e-3, 010, "0.9,0.95", null]', r'[./train.sh, {variant}, on, 1.50, "a,b", C:\new]'
    Path("s.yaml").write_text(f"variants: {names}\ncommand: {command}\nbaseline: 1e-3")
    typed = [f"study.variants={names}", f"study.command={command}", "study.baseline=1e-3"]
    found = run_study([*(["study=s.yaml"] if where == "file" else typed), COMMAND[1], "study.seeds=1", STUDY[-1]])
    assert calls() == [rf"{name}|on|1.50|a,b|C:\new|" for name in NAMES] and found.record.baseline == "1e-3"
    run_study([f"study={found.folder}/study.yaml", f"study.dir={found.folder}", STUDY[-1]])
    assert load_study(found.folder).record.arms == NAMES


def test_backslashes_stay_unless_they_guard_a_space():
    assert split_command(r"run C:\data\new.txt \\host\x my\ file '\d'") == [
        *("run", r"C:\data\new.txt", r"\\host\x", "my file", r"\d")
    ]


def test_a_command_runs_in_its_own_folder():
    Path("their repo").mkdir()
    shutil.move("train.sh", "their repo")
    Path("their repo/lucky-old").touch()
    found = run_study([*STUDY, "study.cwd=their repo", "study.files=lucky-*"])
    assert found.results[0]["loss_mean"] == pytest.approx(1.002) and Path("studies").is_dir()
    assert set(found.trials[0].folder.about["files"]) == {"their repo/./train.sh", "their repo/lucky-old"}


def test_a_command_that_ignores_its_seed_gets_no_verdict_with_one_reason_everywhere(cli):
    status, out, said = cli("study", *STUDY, "study.command=./train.sh {variant} {lr} 1", "study.dir=s", "--json")
    row = json.loads(out)["results"][1]
    assert (status, row["verdict"]) == (0, "no verdict") and "Every seed gives newer the same result" in row["reason"]
    assert row["reason"] == rows("s/results.csv")[1]["reason"] and row["reason"] in " ".join(said.split())
    assert row["reason"].removesuffix(" Make its runs use the seed.") + "\n" in Path("s/table.md").read_text()


def test_a_trainer_that_fails_only_at_the_highest_lr_has_found_a_cliff(cli):
    Path("crash-0.08").touch()
    for is_first in True, False:
        status, out, said = cli("study", *STUDY, "study.lrs=[0.02,0.04,0.08]", "--json")
        assert ("newer|0.08|0" in calls()) == is_first != ("No run needs training" in said)
        row = json.loads(out)["results"][1]
        assert (status, row["verdict"], row["lr_at_edge"]) == (0, "better", False)
        assert row["lr"] == pytest.approx(0.025, rel=0.01)
    assert cli("study", *STUDY, "study.lrs=[0.02,0.08,0.16]", "study.dir=not highest")[0] == 2


@pytest.mark.parametrize(
    "end",
    [
        "kill -9 $$",
        "exit 137",
        "echo Killed; exit 1",
        "echo 'No space left on device'; exit 1",
        "echo 'CUDA out of memory'; exit 1",
    ],
)
def test_a_run_that_the_machine_ends_is_no_cliff_and_is_tried_again(cli, end):
    Path("do-newer-0.04").write_text(end)
    command = "study", *STUDY, "study.lrs=[0.01,0.02,0.04]", "--json"
    status, out, _ = cli(*command)
    row = json.loads(out)["results"][1]
    assert (status, row["verdict"]) == (2, "no verdict") and "A tuning run of newer failed" in row["reason"]
    Path("do-newer-0.04").unlink()
    status, out, _ = cli(*command)
    row = json.loads(out)["results"][1]
    assert (status, row["verdict"], row["lr"]) == (0, "better", pytest.approx(0.025, rel=0.01))


@pytest.mark.parametrize("late", ["study.higher_is_better=false", r"study.pattern=loss (\S+)"])
def test_a_win_under_a_direction_or_pattern_that_was_chosen_late_is_repeated_on_fresh_seeds(late):
    first = [*STUDY, "study.higher_is_better=true"] if "higher" in late else STUDY
    assert not replicated_on(run_study(first))
    assert replicated_on(run_study([*first, late])) == {4, 5, 6}


def attempt(name, *more):
    return run_study([*STUDY, f"study.variants=[old,{name}]", *more])


def replicated_on(study):
    return {run["seed"] for run in study.runs if run["stage"] == "replicate"}


def test_a_winner_among_challengers_repeats_unasked_on_seeds_that_nobody_has_used():
    assert attempt("four").results[1]["verdict"] == "better" and len(calls()) == 6
    used = {1, 2, 3}
    for name in "ddddd", "eeeeee":
        found = attempt(name)
        assert len(replicated_on(found)) == 3 and not replicated_on(found) & used
        assert found.results[1]["verdict"] == "better" and len(calls()) == 10  # one checks the baseline's first three
        used |= replicated_on(found)
    assert [attempt(name).results[1]["verdict"] for name in ("four", "ddddd")] == ["better"] * 2
    assert len(calls()) == 4  # only the checks


def test_a_failed_replication_stays_failed():
    Path("lucky-x").touch()
    first = attempt("x", "study.replicate=true")
    assert first.results[1]["first_diff"] < -1 and first.results[1]["verdict"] == "worse" and calls()
    for more in "study.replicate=false", "study.replicate=true", "study.dir=studies/new", "study.variants=[old,x,y]":
        again = attempt("x", more)
        assert again.results[1]["diff"] == first.results[1]["diff"] and replicated_on(again) == replicated_on(first)


def test_raising_the_seeds_is_a_further_look():
    first = attempt("newer").arms[1].difference
    levels = [attempt("newer", f"study.seeds={seeds}").arms[1].difference.level for seeds in (5, 5, 8, 5)]
    assert levels == pytest.approx([0.01, 0.01, 0.005, 0.01]) and attempt("newer").arms[1].difference == first
    with_another = attempt("newer,other", "study.seeds=8")
    assert with_another.record.further_looks == {"newer": 2} and "further look" in write_methods(with_another)


def test_someone_elses_commands_need_trust(cli, monkeypatch, tmp_path):
    shutil.move(run_study(STUDY).folder, "theirs")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    calls()
    status, _, error = cli("study", "study=theirs/study.yaml")
    assert status == 2 and "--trust-code" in error and not calls()
    assert cli("study", "study=theirs/study.yaml", "study.dir=mine", "study.report=false", "--trust-code")[0] == 0
    assert load_study("mine").results == load_study("theirs").results


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("study.command=./train.sh {lr} | tee log", "needs a shell"),
        ("study.command=./train.sh {LR}", "not a placeholder"),
        ("study.command=./nowhere {lr}", "no such program"),
        ("study.command=./train.sh {variant}", "no command has {lr}"),
        ("study.lrs=null", "give the rates"),
        ("study.pattern=(", "not a regular expression"),
        ("study.pattern=accuracy (.*)", "set study.higher_is_better"),
        ("study.tuning=grid", "Unknown key 'study.tuning'"),
        ("study.pattern=null", "needs study.pattern"),
        ("study.files=[absent]", "matches no file"),
        ("study.cwd=absent", "not a folder"),
        ("study.equal_flops=true", "built-in trainer"),
        ("study.command=null", "needs study.command"),
    ],
)
def test_refusals(setting, said):
    with pytest.raises(InputError, match=said):
        run_study([*STUDY, setting])
