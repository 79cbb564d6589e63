"""A folder from a colleague is data, until the user says otherwise."""

import shutil
from pathlib import Path

import pytest

from helpers import STORED, run
from mini_transformer import InputError, load_run

SOURCE = """open("ran", "w").close()
from mini_transformer import PlainFFN, register_ffn

@register_ffn("theirs")
class Theirs(PlainFFN):
    def activation(self, x):
        return x.relu()
"""


def edit(path, old, new):
    assert old in Path(path).read_text()
    Path(path).write_text(Path(path).read_text().replace(old, new))


@pytest.fixture
def theirs(make, monkeypatch):
    Path("own.py").write_text(SOURCE)
    with monkeypatch.context() as colleague:
        colleague.setenv("XDG_STATE_HOME", str(Path("their home").absolute()))
        run(make("ffn=theirs", "ffn.module=own.py", "run_dir=run", "train.steps=2"))
    Path("own.py").unlink()
    Path("ran").unlink()


def test_its_code_runs_only_with_trust_code(theirs, cli):
    edit("run/config.yaml", "trust_code: false", "trust_code: true")
    commands = [("sample", "run"), ("export", "run", "out"), ("params", "experiment=run/config.yaml")]
    for command in *commands, ("train", "experiment=run/config.yaml"):
        status, _, error = cli(*command)
        assert status == 2 and "--trust-code" in error
    assert cli("report", "run")[0] == cli("diagnose", "run")[0] == 0 and load_run("run").config.ffn.name == "theirs"
    assert not Path("ran").exists()
    assert cli("sample", "run", "--trust-code")[0] == cli(*commands[2], "--trust-code")[0] == 0
    assert load_run("run", trust_code=True).model and Path("ran").exists() and cli("sample", "run")[0] == 2


@pytest.mark.parametrize("change", [("ffn_code/own.py", '"ran"', '"harm"'), ("run.json", '/own.py"', '/other.py"')])
def test_a_copy_of_ones_own_code_that_was_changed_is_not_ones_own(make, change):
    Path("own.py").write_text(SOURCE)
    run(make("ffn=theirs", "ffn.module=own.py", "run_dir=run", "train.steps=2"))
    edit(f"run/{change[0]}", *change[1:])
    with pytest.raises(InputError, match="trust_code"):
        _ = load_run("run").model
    assert not Path("harm").exists()


@pytest.mark.parametrize("module", ["{here}/run/own.py", "run/own.py", "run.own", "/proc/self/cwd/run/own.py"])
def test_a_format_1_folder_cannot_name_code_that_came_with_it(cli, module):
    shutil.copytree(STORED / "format-1" / "finished", "run")
    Path("run/own.py").write_text(SOURCE)
    edit("run/config.yaml", "name: swiglu\n  module: null", f"name: theirs\n  module: {module.format(here=Path.cwd())}")
    for command in ("sample", "run"), ("train", "experiment=run/config.yaml"):
        status, _, error = cli(*command)
        assert status == 2 and ("--trust-code" in error or "No such file" in error) and not Path("ran").exists()


def test_nothing_in_a_stored_config_is_expanded(monkeypatch, cli):
    monkeypatch.setenv("SECRET", "hunter2")
    shutil.copytree(STORED / "format-1" / "finished", "run")
    edit("run/config.yaml", "encoding: utf-8", "encoding: ${oc.env:SECRET}")
    edit("run/config.yaml", "device: cpu", "device: ${broken")
    assert (load_run("run").config.data.encoding, load_run("run").config.device) == ("${oc.env:SECRET}", "${broken")
    edit("run/config.yaml", "norm: rmsnorm", "norm: ${oc.env:SECRET}")
    for command in ("sample", "run"), ("params", "experiment=run/config.yaml"):
        status, _, error = cli(*command)
        assert status == 2 and "hunter2" not in error
