import shlex
from pathlib import Path

import numpy as np
import pytest

from helpers import ROOT
from mini_transformer import load_config
from mini_transformer.config.compose import parse
from mini_transformer.fairness.accounting import measure
from mini_transformer.plugins.lookup import find_variants
from mini_transformer.study.plan_training import plan_training
from mini_transformer.study.preview import run_of, show_plan
from mini_transformer.study.sizing import resized, time_ratio
from mini_transformer.study.spec import load_study_spec


def spec(*overrides):
    return load_study_spec(parse(overrides))


@pytest.mark.parametrize("name", ["quick", "optimisers", "shazeer2020", "stability", "plain_blocks"])
@pytest.mark.parametrize("model", ["micro", "gpt2"])
def test_shipped_studies_hold_at_every_size(name, model):
    study = spec(f"study={name}", f"model={model}")
    target = measure(study.baseline.config, 1).params["non_embedding"]
    for arm in study.arms:
        if arm.label != "none":
            assert measure(arm.config, 1).params["non_embedding"] == pytest.approx(target, rel=0.01)


@pytest.mark.parametrize("model", ["micro", "gpt2"])
@pytest.mark.parametrize("ratio", [0.5, 8])
def test_a_resized_arm_has_the_baselines_parameters(model, ratio):
    target = measure(load_config([f"model={model}"]), 1).params["non_embedding"]
    config = load_config([f"model={model}", f"ffn.ratio={ratio}"])
    assert measure(resized(config, find_variants(config), target), 1).params["non_embedding"] == pytest.approx(
        target, rel=0.01
    )


def test_arms_from_names_overrides_and_a_grid(tiny):
    Path("s.yaml").write_text(
        "variants:\n  relu:\n  mine: {ffn: swiglu, ffn.bias: true}\ngrid:\n  ffn.ratio: [2, 8/3]\n"
    )
    plan = plan_training(spec("study=s.yaml", *tiny))
    arms = plan.spec.arms
    assert [arm.name for arm in arms] == ["relu ratio=2", "relu ratio=8/3", "mine ratio=2", "mine ratio=8/3"]
    assert (arms[3].config.ffn.name, arms[3].config.ffn.bias, arms[3].config.ratios[0]) == ("swiglu", True, 8 / 3)
    assert arms[3].config.model.d_model == 32 and arms[3].lrs == [0.005, 0.01, 0.02]


def test_equal_flops_gives_a_cheaper_arm_more_steps_on_each_rung(tiny):
    plan = plan_training(spec("study=ratios", *tiny, "study.ladder=[16,32]", "study.tokens_per_param=4"))
    for arm in plan.arms:
        base, ratio = plan.spec.baseline_of(arm), 0 if arm.label == "none" else arm.config.ratios[0]
        d, layers = arm.config.model.d_model, arm.config.model.n_layers
        rest = layers * (4 * d * d + 2 * 16 * d) + 257 * d  # multiply-adds of attention, its scores and the head
        cost = (rest + layers * 2 * ratio * d * d) / (rest + layers * 8 * d * d)
        assert run_of(plan, arm).config.train.steps == round(run_of(plan, base).config.train.steps / cost)


def test_the_plan_warns_if_any_arm_of_a_cell_would_repeat_its_text(tiny, capsys):
    arms = "study.variants=[gelu,none,relu]", "study.across.optim=[adamw]"
    show_plan(plan_training(spec(*arms, *tiny, "train.steps=1500", "study.equal_flops=true")))
    assert "will repeat their data: optim=adamw" in "".join(capsys.readouterr())


def test_the_shipped_ladders():
    assert len(spec("study=ladder").arms) == 6 and len(spec("study=headline").arms) == 12
    assert spec("study=ladder_gpu").arms[-1].config.model == load_config(["model=gpt2"]).model


def test_released_spellings_of_the_shipped_studies():
    assert spec("study=ratios", "study.baseline=ratio 2").baseline.label == "ratio 2"
    assert spec("study=quick", "study.seeds=8").config.max_seeds is None
    assert spec("study=optimisers", "study.baseline=relu optim=muon").baseline.label == "relu"
    assert spec("study=optimisers", "study.grid.optim=[muon]").arms[0].name == "relu optim=muon"


def test_typed_arms_keep_the_files_baseline_only_if_it_is_among_them():
    assert spec("study=quick", "study.variants=[relu,gelu]").baseline.name == "gelu"
    assert spec("study=quick", "study.variants=[relu,swiglu]").baseline.name == "relu"


def test_matching_on_flops(tiny):
    plan = plan_training(spec("study.variants=[gelu,moe]", "study.match=flops", *tiny))
    sizes = {arm.name: run_of(plan, arm).sizes for arm in plan.arms}
    assert sizes["moe"].flops["total"] == pytest.approx(sizes["gelu"].flops["total"], rel=0.01)
    assert sizes["moe"].params["ffn"] > 1.9 * sizes["gelu"].params["ffn"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("variants: [relu, swigul]", "Did you mean 'swiglu'"),
        ("variants: [relu, relu]", "Two arms"),
        ("variants: [relu]\nseed: 3", "study.seeds"),
        ("variants: [relu]\nbaseline: gelu", "study.baseline"),
        ("variants: [relu]\nlrs: [0]", "study.lrs"),
        ("variants: {a: {ffn.ratoi: 2}}", "In the arm 'a'"),
        ("variants: {a: {ffn: relu}, b: {tokenizer: char}}", "different tokens"),
        ("variants: [relu", "Cannot read"),
        ("seeds: 3", "needs arms"),
    ],
)
def test_a_faulty_study_is_refused_before_any_run(cli, tiny, text, said):
    Path("s.yaml").write_text(text)
    status, _, error = cli("study", "study=s.yaml", *tiny)
    assert status == 2 and said in error and not Path("studies").exists()


def test_a_study_keeps_to_omp_num_threads(tiny, monkeypatch):
    for threads in 1, 3:
        monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
        assert plan_training(spec("study.variants=[relu]", "study.workers=1", *tiny)).share.threads == threads


RELEASED_QUICK = """variants: [relu, gelu, swiglu, linear]
baseline: gelu
lrs: [0.02, 0.04, 0.08]
seeds: 3
max_seeds: 20
margin: 0.02
overrides:
  model: {d_model: 64, n_layers: 1, n_heads: 4, context: 8}
  arch.local_mixing: true
  tokenizer.vocab_size: 512
  train: {steps: 150, batch_size: 128, eval_every: 0}
"""


def test_the_changelogs_overrides_give_the_released_quick_study():
    Path("quick.yaml").write_text(RELEASED_QUICK)
    section = (ROOT / "CHANGELOG.md").read_text("utf-8").rpartition("mini-transformer study study=quick ")[2]
    documented = spec("study=quick", *shlex.split(section.partition("```")[0].replace("\\\n", "")))
    assert documented.config == spec("study=quick.yaml").config
    assert [arm.config for arm in documented.arms] == [arm.config for arm in spec("study=quick.yaml").arms]


def test_no_shipped_study_has_local_mixing():
    assert not [path for path in (ROOT / "configs").rglob("*.yaml") if "local_mixing" in path.read_text()]
    assert load_config().arch.init == "fan_in"


@pytest.mark.parametrize(
    ("settings", "starts", "said"),
    [
        ("ffn.ratio=2", {"local"}, None),
        ("study.across.model.n_layers=[1,2]", {"local"}, None),
        ("study.grid.arch.init=[local,fan_in]", {"local", "fan_in"}, None),
        ("optim=adamw", {"fan_in"}, "serves only Muon"),
        ("study.grid.optim=[muon,adamw]", {"fan_in"}, "serves only Muon"),
        ("study.across.optim=[muon,adamw]", {"fan_in"}, "serves only Muon"),
        ("arch.position=learned", {"fan_in"}, "needs rotary"),
        ("study.grid.arch=[modern,gpt2]", {"fan_in", "gpt2"}, "needs rotary"),
        ("study.grid.arch.parallel=[true,false]", {"fan_in"}, "differ in arch.parallel"),
    ],
)
def test_the_local_start_is_for_all_arms_or_for_none(tiny, capsys, settings, starts, said):
    study = spec("study=quick", "study.variants=[gelu]", settings, *tiny)
    assert {arm.config.arch.init for arm in study.arms} == starts
    show_plan(plan_training(study))
    out = " ".join(capsys.readouterr().out.split())
    assert ("The arms start at random" in out) == bool(said) and (said or "") in out


def test_arms_are_timed_until_their_ratio_is_known():
    """Over many timings on a noisy clock, the stated error is the real one."""
    random = np.random.default_rng(0)
    ours, theirs = (lambda: 0.012 * random.lognormal(0, 0.1)), (lambda: 0.01 * random.lognormal(0, 0.1))
    ratios, errors = np.array([time_ratio(ours, theirs) for _ in range(100)]).T
    assert errors.max() <= 0.005 and np.log(ratios / 1.2).std() < 0.0075
    assert time_ratio(lambda: 10 * random.lognormal(0, 0.1), lambda: 10)[1] > 0.005  # it gives up after two minutes


def test_a_resized_arm_is_not_told_that_its_ratio_has_no_effect(study, capsys):
    Path("s.yaml").write_text("variants: {gelu: , thin: {ffn.ratio: 2, resize: true}}")
    study("study=s.yaml", "study.dry_run=true")
    out = capsys.readouterr().out
    assert "thin" in out and "has no effect" not in out
