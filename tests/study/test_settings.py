"""An arm is what its name says, and no setting is dropped in silence."""

from operator import attrgetter
from pathlib import Path

import pytest

from helpers import WRITTEN
from mini_transformer import InputError
from mini_transformer.config.compose import parse
from mini_transformer.study.plan_training import plan_training
from mini_transformer.study.preview import run_of, show_plan
from mini_transformer.study.spec import load_study_spec


def spec(text, *overrides):
    Path("s.yaml").write_text(text)
    return load_study_spec(parse(["study=s.yaml", *overrides]))


@pytest.mark.parametrize(
    ("text", "typed", "key", "values"),
    [
        ("variants: {adamw: {optim: adamw}, muon: {optim: muon}}", "optim.name=adamw", "optim.name", ["adamw", "muon"]),
        ("variants: [gelu]\nacross: {model: [micro, tiny]}", "model.d_model=48", "model.d_model", [64, 128]),
        ("variants: [gelu]\nacross: {optim: [adamw, muon]}", "optim.lr=0.02", "optim.lr", [0.003, 0.01]),
        ("variants: [gelu]\nacross: {optim: [adamw, muon]}", "optim.clip=2", "optim.clip", [2, 2]),
        ("variants: {a: {arch: gpt2}}", "arch.qk_norm=true", "arch.qk_norm", [False]),
        ("variants: {a: {optim: muon}, gelu: }\nacross: {optim.name: [adamw]}", "", "optim.name", ["muon", "adamw"]),
        ("variants: [relu]", "ffn.name=gelu", "ffn.name", ["relu"]),
    ],
)
def test_an_arm_is_the_shared_settings_its_cells_and_its_own_and_the_last_wins(text, typed, key, values):
    assert [attrgetter(key)(arm.config) for arm in spec(text, *typed.split()).arms] == values


@pytest.mark.parametrize(
    ("text", "typed", "lost"),
    [
        ("variants: [relu]\nmatch: flops", "ffn.match=none", "study.match=flops"),
        ("variants: [relu]\noverrides: {ffn.match: none}", "study.match=flops", "ffn.match=none"),
        ("variants: [relu]\nlrs: [0.1, 0.2]\noverrides: {optim.lr: 0.5}", "", "optim.lr=0.5"),
        ("variants: [relu]\ngrid: {ffn.ratio: [2, 8]}", "ffn.ratio=3", "ffn.ratio=3"),
        ("variants: [relu]\nacross: {optim: [adamw, muon]}", "optim.lr=0.02", "optim.lr=0.02"),
    ],
)
def test_a_setting_without_effect_is_named(text, typed, lost):
    (note,) = spec(text, *typed.split()).notes
    assert f"{lost} has no effect" in note


def test_an_arm_keeps_its_own_steps_under_equal_flops(tiny):
    plan = plan_training(spec("variants: {gelu:, none:, long: {train.steps: 33}}\nequal_flops: true", *tiny))
    base, none, long = (run_of(plan, arm).config.train.steps for arm in plan.arms)
    assert (base, long) == (20, 33) and none > 20 and "long keeps its own train.steps" in plan.record().notes[0]


def test_resize_is_read_as_a_flag():
    arms = spec("variants: {a: {resize: 'false'}, b: {resize: 'True'}, c: {resize: false}, d: {resize: yes}}").arms
    assert [arm.resize for arm in arms] == [False, True, False, True]
    with pytest.raises(InputError, match="must be true or false"):
        spec("variants: {a: {resize: maybe}}")


def test_the_plan_shows_what_differs_and_what_does_not(tiny, capsys):
    arms = "{gelu:, adamw: {optim: adamw}, same: {ffn.hidden: 128}}"
    show_plan(plan_training(spec(f"variants: {arms}\nacross: {{train.eval_every: [5, 10]}}", *tiny)))
    out = capsys.readouterr().out
    assert "optim.name=adamw" in out and "gelu eval_every=5 and same eval_every=5 resolve to the same run" in out
    assert "adamw eval_every=5 and adamw eval_every=10 resolve to the same run" in out


def test_tuned_options_go_to_the_variants_that_take_them():
    arms = spec("variants: [gelu, factored]\ntune: {ffn.options.rank: [2, 8]}", WRITTEN).arms
    assert [(arm.name, arm.tuned, arm.config.ffn.options) for arm in arms] == [
        ("gelu", "", {}),
        ("factored", "rank=2", {"rank": 2}),
        ("factored", "rank=8", {"rank": 8}),
    ]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("variants: [relu]\ntune: {optim.lr: [1, 2]}", "study.lrs"),
        ("variants: [relu]\ntune: {ffn.ratio: 2}", "lists of values"),
        ("variants: [relu]\ntune: {ffn.ratio: [2]}\ngrid: {ffn.ratio: [4]}", "twice"),
        ("variants: [relu]\nworkers: 1e9", "limit of 10,000"),
    ],
)
def test_refusals(text, said):
    with pytest.raises(InputError, match=said):
        spec(text)
