"""A label never picks an FFN, or an LR, in silence."""

from pathlib import Path

import pytest

from helpers import DRY_RUN, WRITTEN
from mini_transformer import InputError
from mini_transformer.config.compose import parse
from mini_transformer.study.plan_training import plan_training
from mini_transformer.study.spec import load_study_spec


def spec(text, *overrides):
    Path("s.yaml").write_text(text)
    return load_study_spec(parse(["study=s.yaml", *overrides]))


@pytest.mark.parametrize(
    ("arm", "shared", "ffn"),
    [
        ("swiglu: {ffn.ratio: 2}", "", "swiglu"),
        ("swiglu narrow: {ffn.ratio: 2}", "", "swiglu"),
        ("relu: {optim.clip: 0}", "ffn=swiglu", "relu"),
        ("linear wide: {ffn.ratio: 8}", "", "linear"),
        ("narrow: {ffn.ratio: 2}", "ffn=swiglu", "swiglu"),
        ("SwiGLU-narrow: {ffn.ratio: 2}", "ffn=swiglu", "swiglu"),
        ("no linear decay: {optim.decay: 0}", "", "gelu"),
        ("linear decay: {ffn: relu, optim.decay: 1}", "ffn=swiglu", "relu"),
        ("baseline: relu", "", "relu"),
    ],
)
def test_a_clear_arm(arm, shared, ffn):
    assert spec(f"variants:\n  {arm}", *shared.split()).arms[0].config.ffn.name == ffn


@pytest.mark.parametrize(
    ("arm", "shared"),
    [
        *(("linear decay: {optim.decay: 1}", shared) for shared in ("ffn=swiglu", "")),
        ("none: {optim.clip: 0}", "ffn=swiglu"),
        ("relu wide: {ffn.ratio: 8}", "ffn=swiglu"),
        *(
            (f"{name}: {{ffn.ratio: 2}}", "")
            for name in ("SwiGLU", "swiglu-narrow", "narrow_swiglu", "swiglue", "Linear")
        ),
    ],
)
def test_an_ambiguous_arm(arm, shared):
    with pytest.raises(InputError, match="does not say which FFN"):
        spec(f"variants:\n  {arm}", *shared.split())


@pytest.mark.parametrize(
    "line",
    [
        "ffn.ratio: 2",
        "ffn.ratio: 8/3",
        "ffn: swiglu",
        "seeds: 3",
        "lrs: [0.1]",
        "baseline: relu",
        "overrides: {model: micro}",
        "train: {steps: 5}",
    ],
)
def test_a_key_among_the_arms(line):
    with pytest.raises(InputError, match="indentation"):
        spec(f"variants:\n  relu:\n  {line}")


def test_names_stay_as_typed():
    study = spec(
        "variants:\n  on: {arch.qk_norm: on}\n  off: {arch.qk_norm: off}\n  1.10: relu\nbaseline: off\nlrs: [1e-3]"
    )
    assert [(arm.name, arm.config.arch.qk_norm) for arm in study.arms] == [("on", True), ("off", False), ("1.10", True)]
    assert study.baseline.name == "off" and study.config.lrs == [0.001]


def test_a_grid_of_lrs_trains_at_those_lrs(tiny):
    plan = plan_training(spec("variants: [relu]\ngrid: {optim.lr: [0.01, 0.1]}", *tiny))
    assert {arm.name: arm.lrs for arm in plan.spec.arms} == {"relu lr=0.01": [0.01], "relu lr=0.1": [0.1]}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("variants: [relu]\ngrid: {ffn: [gelu]}", "ffn twice"),
        ("variants: [relu]\noverrides: {ffn.layers: [gelu, gelu, gelu, gelu]}", "would replace it"),
    ],
)
def test_a_setting_that_would_belie_the_label(text, said):
    with pytest.raises(InputError, match=said):
        spec(text)


def test_a_swept_option_goes_to_the_variants_that_take_it():
    arms = spec("variants: [gelu, factored]\ngrid: {ffn.options.rank: [2, 8]}", WRITTEN).arms
    assert {arm.name: arm.config.ffn.options for arm in arms} == {
        "gelu": {},
        "factored rank=2": {"rank": 2},
        "factored rank=8": {"rank": 8},
    }


def test_the_plan_shows_each_arms_ffn(cli, tiny):
    spec("variants:\n  mine: {ffn: reglu}")
    assert ["mine", "reglu"] in [
        line.split()[:2] for line in cli("study", "study=s.yaml", *DRY_RUN, *tiny)[1].splitlines()
    ]
