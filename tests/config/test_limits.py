"""Input that must be refused at once, and settings that do nothing."""

import json
from pathlib import Path

import pytest

from helpers import DRY_RUN, run
from mini_transformer import load_config
from mini_transformer.config.compose import presets
from mini_transformer.formats import FORMAT
from mini_transformer.run.summary import unused_settings

ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 50))
DEEP = "[" * 2000 + "]" * 2000


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("study study=quick study.workers=1e9", "limit of 10,000"),
        ("train -m seed=range(0,1000000000)", "limit of 10,000 jobs"),
        ("train -m seed=range(0,1000) optim.lr=range(0.001,1,0.001)", "limit of 10,000 jobs"),
        ("train -m ffn=range(0,1000000000)", "not a range"),
        ("params ffn=moe ffn.experts=1024 model.n_layers=1024", "32,768 in all"),
        ("params ffn=moe ffn.options.experts=1024 model.n_layers=1024", "32,768 in all"),
        (f"params ffn.ratio={DEEP}", "nested more than"),
        (f"study study.variants={DEEP}", "nested more than"),
    ],
    ids=lambda text: text[:50],
)
def test_a_command_past_a_limit(cli, command, said):
    status, _, error = cli(*command.split())
    assert status == 2 and said in error and len(error) < 300


@pytest.mark.parametrize(
    ("text", "said"), [(ALIASES, "aliases"), ("a: &a [*a]", "aliases"), (f"a: {DEEP}", "nested")], ids=range(3)
)
def test_a_yaml_that_would_not_end_wherever_it_is_read(cli, text, said):
    for path in map(Path, ("own.yaml", "presets/model/own.yaml", "run/config.yaml")):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    Path("run/run.json").write_text(json.dumps({"format": FORMAT}))
    Path("run/model.safetensors").touch()
    commands = (
        "train experiment=own.yaml",
        "study study=own.yaml",
        "params model=own --config-dir presets",
        "sample run",
    )
    for command in commands:
        status, _, error = cli(*command.split())
        assert status == 2 and said in error, command


def test_an_empty_config_is_named(make, cli):
    (run(make("run_dir=run", "train.steps=1")).path / "config.yaml").write_text("")
    assert "config.yaml is empty" in cli("sample", "run")[2]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("row", ["Some text.", {"text": "Some text."}, {"messages": [{"role": "a", "content": "b"}]}])
def test_a_json_array_saved_as_json_lines_is_named(cli, row, indent):
    Path("a.jsonl").write_text(json.dumps([row] * 50, indent=indent))
    assert "one JSON array" in cli("prepare", "data.path=a.jsonl", "tokenizer=bytes")[2]


def test_a_setting_that_does_nothing_is_warned_of(tiny, cli):
    settings = "optim.warmup=100", "tokenizer.vocab_size=999", "ffn.experts=8", "data.subset=en"
    for command in ["train", "train.steps=1"], ["params"], ["study", "study.variants=[relu,gelu]", *DRY_RUN]:
        status, out, _ = cli(command[0], *tiny, *command[1:], *settings)
        assert status == 0 and [out.count(f"Warning: {setting} ") for setting in settings] == [1] * 4, command


@pytest.mark.parametrize(("name", "warnings"), [("a.txt", 1), ("a.csv", 0)])
def test_a_column_of_plain_text_is_warned_of(tiny, cli, name, warnings):
    Path(name).write_text("body\n" + "".join(f"row {i}\n" for i in range(300)))
    for command in ["train", "train.steps=1"], ["prepare"], ["study", "study.variants=[relu,gelu]", *DRY_RUN]:
        status, out, _ = cli(command[0], *tiny, *command[1:], f"data.path={name}", "data.column=body")
        assert status == 0 and out.count("Warning: data.column=body ") == warnings, command


def test_a_column_that_only_a_held_out_dataset_has_is_not(tiny, cli):
    from datasets import Dataset

    Dataset.from_dict({"body": ["some held-out text"]}).save_to_disk("saved")
    status, out, _ = cli("prepare", *tiny, "data.val_path=saved", "data.column=body")
    assert status == 0 and "has no effect" not in out


def test_settings_that_act_are_not(make):
    assert not list(unused_settings(make("ffn=moe", "ffn.experts=8")))
    for group in "optim", "experiment", "data":
        for name in presets(group, None):
            assert not list(unused_settings(load_config([f"{group}={name}", *["data.path=a.csv"] * (group != "data")])))
