"""The whole method, tuning included, through `run_custom_study`."""

import math
import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

import simulated_studies as simulated
from mini_transformer import InputError, compare, run_custom_study
from mini_transformer.stats.arm import Arm
from mini_transformer.stats.design import Design
from mini_transformer.stats.search import DIVERGED, FAILED, RAISED, Search
from simulated_studies import drive

slow = pytest.mark.slow
KNOWN_MISSES = "noisier with the LR", "one in six escapes a parabola", "one in six escapes a V"


@pytest.mark.parametrize("curve", ["parabola", "cliff", "a false dip"])
def test_equal_arms_seldom_get_a_verdict_however_many_seeds(curve):
    """A V's rate is near 6%, which a hundred studies cannot tell from 7%. `test_false_verdicts` has a thousand."""
    assert simulated.false_verdicts(100, 3, curve=curve, seeds=30) <= 0.07


def test_that_check_fails_the_best_point_of_a_grid_with_no_allowance_for_tuning():
    random, false = np.random.default_rng(0), []
    for _ in range(100):
        train = simulated.World(random, [0, 0, 0])
        lrs = [min([0.005, *simulated.LRS, 0.08], key=lambda lr: train(arm, lr, 0)) for arm in range(3)]
        found = compare({arm: [train(arm, lr, seed) for seed in range(1, 31)] for arm, lr in enumerate(lrs)}, 0)
        false.append(any(arm.verdict != "inconclusive" for arm in found.values()))
    assert np.mean(false) > 0.25


@slow
@pytest.mark.parametrize("seeds", [5, 12, 30])
@pytest.mark.parametrize("curve", simulated.CURVES | simulated.ERRATIC)
@pytest.mark.parametrize("gains", [False, True])
def test_false_verdicts(curve, seeds, gains):
    rate = simulated.false_verdicts(1000, 3, curve=curve, seeds=seeds, gains=gains)
    if not gains and curve in KNOWN_MISSES and 0.07 < rate <= 0.12:
        pytest.xfail("docs/statistics.md states this limit")
    assert rate <= 0.07


def test_nor_do_lucky_tuning_runs_and_other_scales_give_verdicts():
    assert simulated.false_verdicts(100, 3, curve="one in six escapes a step up", gains=True) <= 0.07


def test_three_seeds_with_shared_luck():
    assert simulated.false_verdicts(400, **simulated.SHARED_LUCK) <= 0.06


@slow
@pytest.mark.parametrize("lrs", [simulated.LRS, 0.02])
@pytest.mark.parametrize("world", simulated.UNEQUAL)
def test_false_verdicts_with_sweeps_and_unequal_noise(world, lrs):
    assert simulated.false_verdicts(1000, lrs=lrs, **simulated.UNEQUAL[world]) <= 0.07


@pytest.mark.parametrize("count", [200, pytest.param(1000, marks=slow)])
def test_power(count):
    found, runs = simulated.power(count, 3)
    assert found >= 0.7 and runs <= 35  # 33, and the searches that are redone


@slow
def test_ten_arms_keep_their_power_beside_a_wild_one():
    assert simulated.power(1000, 10, lrs=0.02)[0] >= 0.8
    assert simulated.power(1000, 10, lrs=0.02, sds=[*[1] * 9, 20])[0] >= 0.8


@slow
def test_stopping_early():
    assert simulated.false_verdicts(1000, 4, seeds=3, max_seeds=12) <= 0.05
    assert simulated.false_equivalents(1000, 4, seeds=3, max_seeds=12) <= 0.05


def test_an_interval_excludes_zero_exactly_when_there_is_a_verdict_and_decided_arms_stop():
    outcomes = list(simulated.studies(10, [0, 1, 2, -2, 6], seeds=3, max_seeds=12))
    for found, _ in outcomes:
        for arm in found.values():
            assert (arm.verdict != "inconclusive") == (arm.low * arm.high > 0) == (arm.p < 0.05)
    assert np.mean([found[4].pairs for found, _ in outcomes]) < 6


def recorded(loss):
    def train(*call):
        train.calls.append(call)
        return loss(*call)

    train.calls = []
    return train


def bowl(variant, lr, seed):
    best, floor = {"a": (0.024, 3.0), "b": (0.05, 2.9)}[variant]
    return floor + 0.03 * math.log2(lr / best) ** 2 + (0.01 * math.sin(seed * ord(variant)) if seed else 0)


def test_each_variant_is_tuned_on_one_seed_and_confirmed_at_its_vertex_on_others():
    train = recorded(bowl)
    found = run_custom_study(train, ["a", "b"], [0.01, 0.02, 0.04], seeds=3)
    tuning, confirming = train.calls[:-6], train.calls[-6:]
    assert [(name, seed) for name, _, seed in sorted(tuning)] == [("a", 0)] * 6 + [("b", 0)] * 6
    assert confirming == [(name, lr, seed) for seed in (1, 2, 3) for name, lr in (("a", 0.024), ("b", 0.05))]
    assert list(found) == ["b"] and (found["b"].verdict, found["b"].lr) == ("better", 0.05)
    gaps = [bowl("b", 0.05, seed) - bowl("a", 0.024, seed) for seed in (1, 2, 3)]
    assert found["b"].tuning_error > 0
    assert found["b"].error == pytest.approx(math.hypot(stats.sem(gaps), found["b"].tuning_error))


def test_with_one_lr_it_is_scipys_paired_test_in_either_direction():
    expected = stats.ttest_rel(*([bowl(name, 0.02, seed) for seed in range(1, 6)] for name in "ba"))
    for higher_is_better, verdict in (False, "better"), (True, "worse"):
        found = run_custom_study(bowl, ["a", "b"], 0.02, higher_is_better=higher_is_better)["b"]
        assert (found.p, found.low, found.high) == pytest.approx((expected.pvalue, *expected.confidence_interval()))
        assert found.verdict == verdict and found.diff < 0


def test_an_arm_whose_best_lr_is_never_bracketed_gets_no_verdict():
    def train(name, lr, seed):
        return bowl(name, lr, seed) if name == "a" else bowl(name, 0.05, seed) - 0.1 * math.log2(lr / 0.01)

    found = run_custom_study(train, ["a", "b"], [0.01, 0.02])["b"]
    assert found.high < 0 and found.verdict == "no verdict" and "best LR of b is the highest" in found.reason


def test_an_error_at_the_highest_lrs_alone_is_a_cliff():
    def raising(fails):
        return lambda name, lr, seed: 1 / 0 if fails(lr, seed) else bowl(name, lr, seed)

    found = run_custom_study(raising(lambda lr, _: lr > 0.07), ["a", "b"], [0.02, 0.04, 0.08])["b"]
    assert (found.verdict, found.lr) == ("better", 0.05)
    for fails in lambda lr, _: lr == 0.04, lambda lr, _: lr < 0.01, lambda *_: True, lambda _, seed: seed == 2:
        with pytest.raises(ZeroDivisionError):
            run_custom_study(raising(fails), ["a", "b"], [0.02, 0.04, 0.08])


@pytest.mark.parametrize("error", [MemoryError(), OSError(28, "No space left"), subprocess.CalledProcessError(-9, "x")])
def test_an_error_of_the_machines_is_never_a_cliff(error):
    def train(name, lr, seed):
        if lr > 0.07:
            raise error
        return bowl(name, lr, seed)

    with pytest.raises(type(error)):
        run_custom_study(train, ["a", "b"], [0.02, 0.04, 0.08])


def test_a_search_that_settles_on_a_lucky_run_is_fitted_again():
    """The curve is GELU's in GPT-2's blocks under AdamW, where one run at 0.025 gave 4.832."""
    curve = {0.00078: 5.158, 0.00156: 4.924, 0.0028: 4.86, 0.00442: 4.932, 0.0125: 5.2, 0.05: 5.319, 0.1: 5.356}

    def train(name, lr, seed):
        usual = np.interp(math.log(lr), np.log(list(curve)), list(curve.values()))
        return 4.832 if (name, lr, seed) == ("b", 0.025, 0) else usual + 0.03 * math.sin(seed * ord(name))

    found = run_custom_study(train, ["a", "b"], [0.025, 0.05, 0.1])["b"]
    assert found.verdict == "inconclusive" and 0.002 < found.lr < 0.004


def test_a_search_that_its_seeds_keep_refuting_gets_no_verdict():
    def train(name, lr, seed):
        return bowl("a", lr, seed) + 0.5 * (name == "b" and seed > 0)

    found = run_custom_study(train, ["a", "b"], [0.01, 0.02, 0.04])["b"]
    assert found.verdict == "no verdict" and "seeds of b did clearly worse" in found.reason


def test_a_large_saving_by_the_gain_does_not_hide_a_lucky_run():
    def loss(run):
        usual = 2.9 if (run.arm, run.lr, run.seed, run.gain) == ("b", 0.16, 0, 1) else bowl("a", run.lr, run.seed)
        return usual - 0.5 * (run.gain > 2) + 0.002 * math.sin(run.seed * ord(run.arm))

    design = Design([Arm(name, "a", Search({"": [0.04, 0.08, 0.16]}, gains=[0.4, 2.5, 6.25])) for name in "ab"], [4])
    found = design.verdicts(drive(design, loss))["b"]
    assert (found.verdict, found.lr) == ("inconclusive", pytest.approx(0.024, rel=0.1))


def gain_study(of_gain):
    design = Design([Arm(name, "a", Search({"": [0.01, 0.02, 0.04]}, gains=[0.4, 2.5, 6.25])) for name in "ab"], [4])

    def loss(run):
        return bowl("a", run.lr, 0) + 0.002 * math.sin(run.seed * ord(run.arm)) + of_gain(math.log2(run.gain))

    results = drive(design, loss)
    tried = [run for run in results if (run.arm, run.stage) == ("b", "tune") and run.gain != 1]
    assert len({run.lr for run in tried}) == 1  # it is not on a grid with the LR
    (chosen,) = {run.gain for run in results if run.stage == "confirm"}
    return sorted(run.gain for run in tried), chosen, design.verdicts(results)["b"]


def test_the_gain_is_followed_past_its_grid_until_the_loss_turns_or_levels_off():
    assert gain_study(lambda x: 0.01 * (x - 1) ** 2)[:2] == ([0.4, 2.5, 6.25], 2)
    assert gain_study(lambda x: 0.01 * (x - 4) ** 2)[:2] == ([0.4, 2.5, 6.25, 15.6, 38.9], 16)
    tried, chosen, found = gain_study(lambda x: 0.001 * 4**x)
    assert (tried, chosen, found.verdict) == ([0.4, 2.5, 6.25], 0.4, "inconclusive")
    tried, _, found = gain_study(lambda x: -0.01 * x)
    assert len(tried) == 7 and found.verdict == "no verdict" and "still falling" in found.reason


@pytest.mark.parametrize("lost", [DIVERGED, RAISED])
def test_a_gain_at_which_training_breaks_is_a_cliff(lost):
    _, chosen, found = gain_study(lambda x: lost if x else 0)
    assert (chosen, found.verdict) == (1, "inconclusive")


def test_the_regret_of_the_gain_widens_the_interval():
    assert gain_study(lambda x: 0.05 * abs(x - 0.7))[2].tuning_error > 2 * gain_study(lambda x: 0)[2].tuning_error


def test_while_tuning_holds_the_interval_open_a_tuning_run_comes_before_more_seeds():
    def vee(name, lr, seed):
        return 0.05 * abs(math.log2(lr / 0.024)) + 0.02 * (name == "b") + 0.0005 * math.sin(seed * ord(name))

    train = recorded(vee)
    found = run_custom_study(train, ["a", "b"], [0.01, 0.02, 0.04], seeds=4, max_seeds=20)["b"]
    at_once = run_custom_study(vee, ["a", "b"], [0.01, 0.02, 0.04], seeds=4)["b"]
    after_first_look = train.calls[train.calls.index(("b", found.lr, 4)) + 1]
    assert after_first_look[2] == 0 and found.tuning_error < at_once.tuning_error and found.lr == at_once.lr
    assert found.verdict == "worse" and found.pairs <= 6


def test_the_error_of_timing_is_carried_into_the_interval():
    """The loss falls by 0.4 for each factor of e in the steps, which are known to 5%."""
    arms = [Arm("a", "a", Search({"": [0.02]})), Arm("b", "a", Search({"": [0.02]}), timing_error=0.05)]
    design = Design(arms, [5])
    results = drive(design, lambda run: bowl(run.arm, run.lr, run.seed) + 0.4 * math.log(2) * (run.stage == "halve"))
    gaps = [bowl("b", 0.02, seed) - bowl("a", 0.02, seed) for seed in range(1, 6)]
    assert design.verdicts(results)["b"].error == pytest.approx(math.hypot(stats.sem(gaps), 0.4 * 0.05))


def test_a_score_is_tuned_upwards():
    found = run_custom_study(lambda *call: -bowl(*call), ["b", "a"], [0.02, 0.04, 0.08], higher_is_better=True)
    assert (found["a"].verdict, found["a"].lr) == ("worse", 0.024)


@pytest.mark.parametrize("lost", [None, math.nan, -math.inf])
def test_an_arm_that_loses_a_seed_cannot_win(lost):
    found = run_custom_study(lambda *call: lost if call[::2] == ("b", 4) else bowl(*call), ["a", "b"], 0.03)["b"]
    assert (found.verdict, found.high) == ("inconclusive", math.inf)


def test_variants_with_the_same_results_get_no_verdict_and_no_more_seeds():
    train = recorded(lambda _, lr, seed: bowl("a", lr, seed))
    found = run_custom_study(train, ["a", "b"], 0.02, seeds=3, max_seeds=9, margin=0.1)["b"]
    assert (found.verdict, found.same_as, len(train.calls)) == ("no verdict", "a", 6)


@pytest.mark.parametrize(("lasts", "verdict"), [(True, "better"), (False, "inconclusive")])
def test_a_win_stands_only_if_it_repeats_on_fresh_seeds(lasts, verdict):
    train = recorded(lambda name, _, seed: math.sin(seed * ord(name)) - 9 * (name == "b" and (lasts or seed < 6)))
    found = run_custom_study(train, ["a", "b", "c"], 0.02, replicate=True)["b"]
    assert {(name, seed) for name, _, seed in train.calls[15:]} == {(n, s) for n in "ab" for s in range(6, 11)}
    assert (found.first.verdict, found.verdict) == ("better", verdict)
    assert found.diff == pytest.approx(np.mean([train("b", 0, s) - train("a", 0, s) for s in range(6, 11)]))


def test_options_are_searched_with_the_lr_and_one_is_confirmed():
    grid = [0.01, 0.02, 0.04]
    design = Design([Arm("a", "a", Search({"": grid})), Arm("b", "a", Search({"x": grid, "y": grid}))], [3])
    results = drive(design, lambda run: bowl("a", run.lr, run.seed) - 0.1 * (run.tuned == "y"))
    assert {run[2::2] for run in results if run[:2] == ("b", "confirm")} == {(0.024, "y")}
    assert len(results) == 24 == sum(map(design.least_runs, design.arms))


def test_an_arm_whose_search_failed_is_not_confirmed():
    design = Design([Arm(name, "a", Search({"": [0.01, 0.02, 0.04]})) for name in "ab"], [3])
    results = drive(design, lambda run: FAILED if run[:3] == ("b", "tune", 0.01) else bowl(run.arm, run.lr, run.seed))
    assert {run.arm for run in results if run.stage == "confirm"} == {"a"}
    assert design.verdicts(results)["b"].verdict == "no verdict"


def test_a_further_tuning_run_that_fails_leaves_the_allowance_for_tuning_as_it_was():
    def loss(run):
        return 0.05 * abs(math.log2(run.lr / 0.024)) + 0.0005 * math.sin(run.seed * ord(run.arm))

    arms = [Arm(name, "a", Search({"": [0.01, 0.02, 0.04]})) for name in "ab"]
    first, design = drive(Design(arms, [4]), loss), Design(arms, [4, 6])
    results = drive(design, lambda run: FAILED if run.stage == "tune" and run not in first else loss(run))
    assert sum(map(math.isnan, results.values())) == 2
    expected = Design(arms, [4]).verdicts(first)["b"].tuning_error
    assert design.verdicts(results)["b"].tuning_error == pytest.approx(expected, rel=0.2)


def test_the_forecast_after_three_seeds_is_the_gap_that_all_seeds_would_find():
    design = Design([Arm(name, "a", Search({"": [0.02]})) for name in "ab"], [8])
    results = drive(design, lambda run: bowl(run.arm, run.lr, run.seed))
    assert design.smallest_gap({run: loss for run, loss in results.items() if run.seed < 3}) is None
    sd = np.std([bowl("b", 0.02, seed) - bowl("a", 0.02, seed) for seed in (1, 2, 3)], ddof=1)
    first = {run: loss for run, loss in results.items() if run.seed <= 3}
    assert design.smallest_gap(first) == pytest.approx(1.16 * sd, rel=0.01)  # the tabled effect size for 8 pairs


@pytest.mark.parametrize(
    ("change", "said"),
    [
        *(({"variants": bad}, "two or more different") for bad in ("ab", ["a"], ["a", "a"])),
        *(({"lrs": bad}, "numbers above 0") for bad in ([], [0], "0.1", [None])),
        ({"baseline": "c"}, "Unknown baseline"),
        ({"seeds": 10**9}, "from 1 to 1,000"),
        ({"max_seeds": 2}, "from seeds=5"),
        ({"margin": -1}, "above 0"),
        ({"train": lambda *_: {"loss": 1}}, "returned a dict"),
    ],
)
def test_bad_input(change, said):
    with pytest.raises(InputError, match=said):
        run_custom_study(**{"train": bowl, "variants": ["a", "b"], "lrs": [0.01]} | change)


def test_it_needs_no_torch_and_no_disk(tmp_path):
    code = """
import sys, mini_transformer
mini_transformer.run_custom_study(lambda name, lr, seed: lr + seed * ord(name), ["a", "b"], [1, 2, 4])
print([name for name in sys.modules if name in ("torch", "hydra", "mini_transformer.storage")])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n" and not list(tmp_path.iterdir())
