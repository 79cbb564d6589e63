"""study.budget, the dry run's estimate and the next step. Time itself is not tested, so a rate of FLOPs stands in."""

import re
import shlex
from itertools import pairwise
from pathlib import Path

import pytest
import yaml

from mini_transformer import InputError, load_config, run_study
from mini_transformer.config.compose import parse
from mini_transformer.fairness.accounting import measure
from mini_transformer.study import budget, estimate
from mini_transformer.study.plan_training import plan_training
from mini_transformer.study.sizes import SIZES, size_of
from mini_transformer.study.spec import StudyConfig, load_study_spec


@pytest.fixture
def machine(monkeypatch):
    """Its `flops` a second can be changed."""
    found = {"flops": 1e10}
    monkeypatch.setattr(
        budget, "likely_seconds", lambda plan: estimate.over_all_runs(plan, lambda run: run.run_flops) / found["flops"]
    )
    return found


@pytest.fixture
def budgeted(fake_study, machine, text_file):
    Path("long.txt").write_text("".join(f"{number} {text_file.read_text()}" for number in range(8)))
    shared = "data.path=long.txt", "tokenizer=bytes", "train.eval_tokens=256", "device=cpu", "study.workers=1"
    design = "study.variants=[gelu,relu]", "study.lrs=0.01", "study.seeds=2", "study.report=false"
    return lambda *overrides: run_study([*shared, *design, *overrides])


def test_the_family_runs_from_quick_to_100m_parameters_in_small_steps():
    quick = load_study_spec({"study": "quick"})
    assert size_of(quick.shared) == SIZES[0] and quick.config.lrs == [SIZES[0].lr * factor for factor in (0.5, 1, 2)]
    configs = [load_config([f"{key}={value}" for key, value in size.settings.items()]) for size in SIZES]
    assert measure(configs[-1], 512).params["total"] == pytest.approx(1e8, rel=0.02)
    for index in 0, 10, -1:
        assert measure(configs[index], 512).flops["total"] * SIZES[index].tokens == pytest.approx(
            2 * SIZES[index].cost, rel=0.01
        )
    for small, large in pairwise(SIZES):
        assert 1.3 < large.cost / small.cost < 1.95 and large.tokens > 0.97 * small.tokens
        assert large.layers >= small.layers and large.context >= small.context
        assert large.batch_size * large.context >= small.batch_size * small.context


@pytest.mark.parametrize(
    ("text", "seconds"), [("90s", 90), ("20m", 1200), ("1h30m", 5400), ("1.5 Hours", 5400), ("2d", 172800)]
)
def test_times_as_people_write_them(text, seconds):
    assert StudyConfig(budget=text).budget_seconds == seconds


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ("study.budget=20", "with its unit"),
        ("study.budget=20ms", "with its unit"),
        ("study.budget=-5m", "with its unit"),
        ("study.budget=1s", "too short"),
        ("study.budget=5m model=small", "and model both set the size"),
        ("study.budget=5m train.steps=9", "and train.steps both set the size"),
        ("study.budget=5m study.ladder=[32,64]", "and study.ladder both"),
        ("study.budget=5m study.launcher=slurm", "cannot time Slurm's nodes"),
        ("study.budget=5m study.command=true", "cannot be used with a command"),
        ("budget=5m", "Did you mean 'study.budget'"),
    ],
)
def test_a_budget_that_cannot_be_kept_is_refused(budgeted, overrides, said):
    with pytest.raises(InputError, match=said):
        budgeted(*overrides.split())
    assert not Path("studies").exists()


def test_the_largest_size_that_fits_is_kept_on_a_busier_machine(budgeted, machine, capsys):
    first = budgeted("study.budget=2m")
    size = size_of(first.baseline.config)

    def seconds(size):
        config = load_config([f"{key}={value}" for key, value in size.settings.items()])
        return 4 * 3 * measure(config, 257).flops["total"] * size.tokens / machine["flops"]

    assert size != SIZES[0] and seconds(size) <= 120 < seconds(SIZES[SIZES.index(size) + 1])
    assert " ".join(f"{key}={value}" for key, value in size.settings.items()) in capsys.readouterr().out
    machine["flops"] /= 3
    assert budgeted("study.budget=120s").folder == first.folder and "No run needs training" in capsys.readouterr().out
    assert size_of(budgeted("study.budget=119s").baseline.config).cost < size.cost
    stored = yaml.safe_load((first.folder / "study.yaml").read_text())
    assert "budget" not in stored and size.settings.items() <= stored["overrides"].items()
    assert (
        run_study([f"study={first.folder / 'study.yaml'}", "study.workers=1", "study.report=false"]).folder
        == first.folder
    )
    assert budgeted("study.budget=2m").folder == first.folder


def test_a_short_text_caps_the_size_and_a_larger_one_is_named(budgeted, capsys):
    found = budgeted("study.budget=1d")
    tokens = int(re.search(r"Tokens: (\S+) train", out := capsys.readouterr().out)[1].replace(",", ""))
    assert size_of(found.baseline.config) == [size for size in SIZES if size.tokens <= tokens][-1]
    assert "This text is too short" in out and "data=fineweb_edu" in out and "repeat their data" not in out


def test_the_next_step_is_a_command_that_works(fake_study, cli):
    fake_study("study.variants=[gelu,relu]", "study.dir=my study", "study.report=false")
    out = cli("study", "study=my study/study.yaml", "study.dir=my study", "study.workers=1", "study.report=false")[1]
    words = shlex.split(re.search(r"(?m)^Next step, with 10 times the compute in about \d+ min here: (.*)$", out)[1])
    larger = run_study([*words[words.index("study") + 1 :], "study.report=false"])
    assert [(arm.name, arm.config.train.steps) for arm in larger.arms] == [("gelu", 60), ("relu", 60)]


def test_along_the_family_the_next_step_is_a_budget(budgeted, capsys):
    budgeted("study.budget=30s")
    assert re.search(r"(?m)^Next step.* study=studies/study-\w+/study.yaml study.budget=\d+m", capsys.readouterr().out)


def test_a_dry_run_gives_the_cost_that_the_study_then_has(cli, study, tiny):
    arms = "study.variants=[relu,swiglu]", "model.d_model=128", "study.lrs=0.01", "study.seeds=2", "study.workers=1"
    status, out, _ = cli("study", *tiny, *arms, "train.steps=6", "--dry-run")
    assert (
        status == 0
        and re.search(r"Likely time on this machine, uncompiled: \d+ s", out)
        and not Path("studies").exists()
    )
    runs, flops, megabytes = map(float, re.search(r"(\d+) runs, (\S+) FLOPs and (\d+) MB of disk", out).groups())
    found = study(*arms, "study.report=false")
    assert runs == len(found.runs)
    assert flops == pytest.approx(
        sum(3 * trial.result.flops["total"] * trial.result.tokens for trial in found.trials), rel=0.05
    )
    assert megabytes == pytest.approx(sum(path.stat().st_size for path in found.folder.rglob("*")) / 1e6, rel=0.1)


def test_a_large_step_is_timed_in_miniature_and_scaled_by_flops(tiny, monkeypatch):
    """Here a step takes a second for each GFLOP, and its optimiser takes none."""
    large = (
        "model.d_model=256",
        "model.n_layers=8",
        "train.batch_size=512",
        "ffn.ratio=[4,4,4,4,4,4,4,4]",
        "train.steps=1000",
    )
    plan = plan_training(
        load_study_spec(parse([*tiny, *large, "study.variants=gelu", "study.workers=1", "train.eval_every=0"]))
    )
    (run,), built = estimate.runs_of(plan).values(), []
    monkeypatch.setattr(estimate, "warmed_up_trainer", lambda small, _: built.append(small))
    monkeypatch.setattr(estimate, "_median_seconds", lambda _: built[0].step_flops / 1e9)
    seconds = estimate.likely_seconds(plan)
    assert built[0].step_flops < run.step_flops / 50
    assert seconds == pytest.approx(estimate.over_all_runs(plan, lambda run: run.run_flops) / 1e9, rel=0.01)


def test_already_trained_counts_the_later_runs_of_the_other_arms(fake_study, capsys):
    settings = "study.lrs=[0.01,0.02]", "study.extend=0", "study.seeds=3", "study.report=false"
    first = fake_study("study.variants=[gelu,relu]", *settings)
    capsys.readouterr()
    fake_study("study.variants=[gelu,relu,silu]", *settings)
    assert f"At least 5 runs need training. Already trained: {len(first.runs)}." in capsys.readouterr().out
