import itertools
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from helpers import rows, shared
from mini_transformer import InputError, compare
from mini_transformer.stats.verdicts import detectable_shift, holds_over, holm, judge, look_counts


def test_two_arms_get_scipys_paired_test():
    base, arm = np.random.default_rng(0).normal(4, 0.01, (2, 5))
    found, expected = compare({"base": base, "a": arm - 0.05}, "base")["a"], stats.ttest_rel(arm - 0.05, base)
    for figures in (found.p, found.low, found.high), (found.p_holm, found.ci_low, found.ci_high):
        assert figures == pytest.approx((expected.pvalue, *expected.confidence_interval()))
    assert found.verdict == "better" and compare({"base": base, "a": arm - 0.05}, "a")["base"].verdict == "worse"


@pytest.mark.parametrize(("arms", "seeds", "borrowed"), [(3, 5, 2), (4, 5, 4), (6, 5, 8), (10, 8, 8)])
def test_many_arms_follow_the_documented_formula(arms, seeds, borrowed):
    table = np.random.default_rng(0).normal(4, 0.01, (arms, seeds)) + 0.01 * np.arange(arms)[:, None]
    variances = (table[1:] - table[0]).var(1, ddof=1)
    between = (table[:, None] - table).var(2, ddof=1)[np.triu_indices(arms, 1)]
    assert between.min() > 0.1 * variances.max()  # so that no two arms count as one
    for arm, found in compare(dict(enumerate(table)), 0).items():
        own, others, df = variances[arm - 1], np.delete(variances, arm - 1).mean(), seeds - 1 + borrowed
        variance = max(own, ((seeds - 1) * own + borrowed * others) / df)
        t = stats.t(df, (table[arm] - table[0]).mean(), math.sqrt(variance / seeds))
        assert (found.low, found.high) == pytest.approx(t.interval(0.95 ** (1 / (arms - 1))))
        assert found.p == pytest.approx(1 - (1 - 2 * min(t.cdf(0), t.sf(0))) ** (arms - 1))


def test_arms_that_share_their_luck_count_once():
    """A sweep of a gain near 1: its arms differ from the baseline by one and the same draw."""
    random = np.random.default_rng(0)
    base, draw = random.normal(4, 0.01, (2, 5))
    sweep = {gain: draw + random.normal(0, 0.0005, 5) for gain in range(5)}
    for arm, found in compare({"base": base} | sweep, "base").items():
        assert (found.df, found.error) == (4, pytest.approx(stats.sem(sweep[arm] - base)))


def test_replicates_of_one_recipe_dealt_into_arms():
    recipes, random, false = {}, np.random.default_rng(0), []
    for row in rows(shared("runs/modded_replicates.csv")):
        recipes.setdefault(row["recipe"], []).append(float(row["val_loss"]))
    for losses, arms in itertools.product(recipes.values(), [3, 7] * 250):
        found = compare(dict(enumerate(random.permutation(losses)[: 5 * arms].reshape(arms, 5))), 0)
        false.append(any(arm.verdict != "inconclusive" for arm in found.values()))
    assert np.mean(false) <= 0.06


def test_a_verdict_holds_over_cells_at_sidaks_level():
    for shift in np.linspace(0.01, 0.06, 20):
        found = compare({"base": range(5), "a": shift + np.array([0.02, 0.99, 2.01, 3, 3.98])}, "base")["a"]
        expected = None if found.p > 0.05 else 1 - (1 - found.p) ** 4 < 0.05
        assert holds_over(4, found, None) == expected


def test_a_shared_variance_decides_real_runs_that_paired_tests_cannot():
    losses = {}
    for row in rows(Path(__file__).with_name("ten_ffns.csv")):
        losses.setdefault(row["variant"], []).extend([float(row["test_loss"])] if row["stage"] == "confirm" else [])
    assert [arm for arm, found in compare(losses, "relu").items() if found.verdict == "better"] == [
        "gelu",
        "geglu",
        "swiglu",
    ]


def test_an_arm_keeps_the_figures_of_the_look_that_decided_it():
    assert look_counts(3, 12) == [3, 4, 6, 9, 12] and look_counts(5, None) == look_counts(5, 5) == [5]
    table = {"base": dict(enumerate([0, 0, 0, 0, 0])), "a": dict(enumerate([1, 1.001, 0.999, -9, 9]))}
    found = judge(table, "base", None, [3, 5])["a"]
    assert (found.verdict, found.pairs, found.level) == ("worse", 3, pytest.approx(0.01))


def test_a_margin():
    losses = {"base": [4, 4, 4, 5], "near": [4.001, 3.999, 4.002, 5], "wide": [4.1, 3.9, 4.2, 4.8]}
    assert (
        compare(losses, "base", margin=0.01)["wide"].verdict
        == compare(losses, "base")["near"].verdict
        == "inconclusive"
    )
    assert compare({arm: losses[arm] for arm in ("base", "near")}, "base", margin=0.01)["near"].verdict == "equivalent"


@pytest.mark.parametrize("diverged", [None, math.nan, math.inf])
def test_twins_one_seed_and_survivors(diverged):
    base = [4.0, 4.1, 4.2, 4.3]
    arms = {"twin": base, "one": [1.0], "lucky": [3.0, 3.101, 3.2, diverged], "bad": [5.0, 5.101, 5.2, diverged]}
    found = compare({"base": base} | arms, "base")
    assert [d.verdict for d in found.values()] == ["inconclusive", "no verdict", "inconclusive", "worse"]
    assert found["lucky"].high == math.inf
    assert compare({"base": base, "a": [4.0, 4.1001, 4.2, diverged]}, "base", margin=1)["a"].verdict == "inconclusive"


@pytest.mark.parametrize("paired", [True, False])
@pytest.mark.parametrize("losses", [{"base": [4, 4, 4], "a": [3, 3, 3]}, {"base": [4, 4.1, 4.2], "a": [3, 3, 3]}])
def test_results_that_do_not_vary_get_no_verdict(losses, paired):
    found = compare(losses, "base", paired=paired)["a"]
    assert found.verdict == "no verdict" and "Every seed gives a the same result" in found.reason


def test_twins_lend_no_certainty():
    base, arm = np.random.default_rng(0).normal(4, 0.01, (2, 5))
    assert compare({"base": base, "a": arm, "b": base, "c": arm}, "base")["a"].df == 4


@pytest.mark.parametrize(
    ("losses", "said"), [({"a": [1]}, "Unknown baseline"), ({"base": [1], "a": "12"}, "list of numbers")]
)
def test_bad_input(losses, said):
    with pytest.raises(InputError, match=said):
        compare(losses, "base")


def test_compare_needs_no_torch():
    code = (
        "import sys, mini_transformer as m; m.compare({'a': [1, 2], 'b': [2, 4]}, 'a'); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_holm():
    assert holm([0.01, 0.04, 0.03, 0.005, 0.6]) == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.6])


def test_published_detectable_effects():
    effects = [detectable_shift(n - 1, 0.05) / math.sqrt(n) for n in (3, 4, 5, 8)]
    assert effects == pytest.approx([3.26, 2.13, 1.68, 1.16], abs=0.006)


def test_the_seeds_needed_give_80_percent_power():
    gaps = np.array([0.02, -0.01, 0.015, 0.0, 0.01])
    needed = compare({"base": range(5), "a": np.arange(5) + gaps}, "base")["a"].seeds_needed
    trials = np.random.default_rng(0).normal(gaps.mean(), gaps.std(ddof=1), (4000, needed))
    assert np.mean(stats.ttest_1samp(trials, 0, axis=1).pvalue < 0.05) == pytest.approx(0.81, abs=0.03)
