"""The command line is Hydra's, and takes what people type."""

import itertools
import re
from operator import attrgetter
from pathlib import Path

import pytest
import yaml

from helpers import WRITTEN, finish, start
from mini_transformer import load_config
from mini_transformer.config.app import Done, run_app
from mini_transformer.storage.folder import RunFolder


@pytest.fixture(autouse=True)
def own_presets():
    files = {
        "mine/ffn/wide.yaml": "name: swiglu\nratio: 8",
        "mine/experiment/keyed.yaml": "# @package _global_\nffn: {name: reglu, ratio: 3}",
        "file.yaml": "model: micro\nffn: {name: relu, ratio: 2}\noptim: {lr: 0.5}\ndata.path: ${HOME}/a",
        "mine/recipe/long.yaml": "# @package _global_\ntrain: {steps: 7}",
        "nested.yaml": "experiment: keyed\nrecipe: long\ntokenizer: bytes\nffn: moe\nffn.experts: 3",
        "a,b.txt": "",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def jobs(*argv):
    configs = []
    assert run_app(lambda config, _: configs.append(config) or Done(0), list(argv)) == 0
    return configs


@pytest.mark.parametrize(
    ("overrides", "key", "value"),
    [
        (["+train.steps=1e3", "++seed=2", "experiment=null"], "train.steps", 1000),
        (["data.path=~/my texts/é, (1) [a]='b'.txt"], "data.path", "~/my texts/é, (1) [a]='b'.txt"),
        (["data.path=${HOME}\\x\\"], "data.path", "${HOME}\\x\\"),
        (["ffn=relu", "run_dir=out/${ffn.name}-${seed}"], "run_dir", "out/relu-0"),
        (["ffn=mine", "ffn.options.rank=8", "ffn.ratio=8/3"], "ffn.options", {"rank": 8}),
        (["+recipe=long"], "train.steps", 7),
        (["experiment=keyed", "~ffn.ratio"], "ffn.ratio", 4),
        (["ffn.ratio=2", "ffn=wide"], "ffn.ratio", 2),
        (["ffn=wide", "experiment=keyed"], "ffn.name", "swiglu"),
        (["ffn=gelu", "experiment=keyed"], "ffn.name", "gelu"),
        (["experiment=shakespeare_speedrun", "data.path=x", "ffn=none"], "ffn.name", "none"),
        (["experiment=nested.yaml"], "ffn.ratio", 3),
        (["experiment=file.yaml", "optim=adamw"], "optim.lr", 0.003),
        (["experiment=file.yaml", "ffn=wide", "model.context=8"], "ffn.ratio", 8),
        (["experiment=file.yaml", "model=small"], "data.path", "${HOME}/a"),
    ],
)
def test_the_command_and_load_config_agree(overrides, key, value):
    (config,) = jobs(*overrides, "-cd", "mine")
    assert attrgetter(key)(config) == value and config == load_config(overrides, "mine")


def test_sweeps():
    assert [c.ffn.name for c in jobs("-m", "ffn=glob(*glu)")] == ["geglu", "glu", "reglu", "swiglu"]
    assert [(c.ffn.name, c.seed) for c in jobs("ffn=mine,relu", "-m", "seed=range(2)")] == [
        *itertools.product(["mine", "relu"], [0, 1])
    ]
    assert [c.data.path for c in jobs("-m", "data.path=é 1,b") + jobs("-m", "data.path=a,b.txt")] == [
        "é 1",
        "b",
        "a,b.txt",
    ]
    assert [c.ffn.name for c in jobs("-m", "ffn=relu,silu", "experiment=keyed", "-cd", "mine")] == ["relu", "silu"]


def test_a_job_gets_what_hydra_composed_and_nothing_is_composed_again(monkeypatch):
    monkeypatch.setattr("mini_transformer.config.compose.composed", pytest.fail)
    assert jobs("ffn=swiglu", "model=micro", "experiment=file.yaml")[0].optim.lr == 0.5


@pytest.mark.parametrize("flag", ["-c", "--cfg"])
def test_cfg_prints_the_config_and_trains_nothing(cli, flag):
    before = set(Path().iterdir())
    status, out, _ = cli("train", "ffn=moe", flag, "job")
    assert status == 0 and yaml.safe_load(out)["ffn"]["top_k"] == 2 and yaml.safe_load(out)["optim"]["clip"] == 1
    assert set(Path().iterdir()) == before


def test_help_info_and_completion(cli, monkeypatch):
    assert "swiglu_clamped" in (said := cli("train", "--help", "-cd", "mine")[1]) and "wide" in said
    assert "ffn/swiglu" in finish(start("train", "ffn=swiglu", "--info", "defaults"))
    for line, offered in (
        ("mini-transformer train ffn=swi", "ffn=swiglu ffn=swiglu_clamped"),
        ("mini-transformer train optim.mom", "optim.momentum="),
    ):
        monkeypatch.setenv("COMP_LINE", line)
        assert cli("-sc", "query=bash")[1].strip() == offered


@pytest.mark.slow
def test_joblibs_launcher_with_a_users_variant_and_a_divergence(tiny):
    sweep = "-m", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "optim.lr=1e30,0.01", "run_dir=out/${optim.lr}"
    out = finish(start("train", *tiny, WRITTEN, "ffn=right", "train.steps=2", "train.diagnostics=false", *sweep), 3)
    assert RunFolder("out/1e+30").status == "diverged"
    rows = [re.split(r"\s{2,}", line) for line in out.partition("Ranked by")[2].splitlines()]
    losses = {row[0]: row[3] for row in rows if row[0].startswith("right")}
    assert losses == {"right lr=0.01": f"{RunFolder('out/0.01').result.val_loss:.4f}", "right lr=1e+30": "diverged"}


@pytest.mark.slow
def test_optunas_sweeper_is_told_each_validation_loss(cli, tiny):
    search = "hydra/sweeper=optuna", "hydra.sweeper.n_trials=3", "hydra.sweeper.sampler.seed=0"
    assert cli("train", "-m", *tiny, *search, "optim.lr=tag(log, interval(1e-4, 0.1))")[0] == 0
    best = min(map(RunFolder, Path("runs").iterdir()), key=lambda folder: folder.result.val_loss)
    found = yaml.safe_load(next(Path("multirun").rglob("optimization_results.yaml")).read_text())
    assert (found["best_value"], found["best_params"]["optim.lr"]) == (best.result.val_loss, best.config.optim.lr)
