import numpy as np
import pytest
from scipy import stats

from mini_transformer.stats.arm import Arm
from mini_transformer.stats.design import Design
from mini_transformer.stats.search import Search
from mini_transformer.stats.verdicts import change_in_gap, judge
from simulated_studies import COUNTS, count_verdicts, drive, false_pairs


@pytest.mark.parametrize("count", [40, pytest.param(1000, marks=pytest.mark.slow)])
def test_equal_arms_seldom_get_a_verdict_in_any_pair(count):
    assert false_pairs(count, 5, [5]) <= stats.binom.ppf(0.99, count, 0.05) / count


def test_arms_go_on_while_any_of_their_pairs_is_open_whichever_is_the_baseline():
    means, luck = {"base": 1, "a": 0, "b": 0, "far": 2}, np.random.default_rng(0).normal(0, 0.01, (4, 10))

    def conduct(baseline, all_pairs):
        arms = [Arm(name, baseline, Search({"": [0.1]})) for name in means]
        design = Design(arms, [4, 6, 9], all_pairs=all_pairs)
        results = drive(design, lambda run: means[run.arm] + luck[list(means).index(run.arm), run.seed])
        return design.gaps(results), [sum(run.arm == name for run in results) for name in means]

    assert conduct("base", False)[1] == [4, 4, 4, 4]
    gaps, seeds = conduct("base", True)
    assert seeds == [4, 9, 9, 4] and len(gaps) == 6 and gaps["b", "a"].verdict == "inconclusive"
    assert gaps["b", "a"].level == pytest.approx(1 - (1 - 0.8 * 0.05) ** (1 / 6))
    turned = conduct("b", True)[0]["a", "b"]
    assert (turned.low, turned.high) == pytest.approx((-gaps["b", "a"].high, -gaps["b", "a"].low))


@pytest.mark.parametrize("kind", COUNTS)
def test_equal_counts_seldom_get_a_verdict(kind):
    assert sum(count_verdicts(300, 6, COUNTS[kind])) < 0.06


def test_counts_that_never_vary_still_have_an_interval():
    def found(ours, theirs):
        return judge({"a": dict(enumerate(theirs)), "b": dict(enumerate(ours))}, "a", None, counts=True)["b"]

    assert found([0] * 4, [0] * 4).high == pytest.approx(stats.t.ppf(0.975, 3) / 4)
    assert found([1] * 3, [0] * 3).verdict == "inconclusive" and found([1] * 10, [0] * 10).verdict == "worse"


def test_the_change_in_a_gap_has_welchs_interval():
    first, second = np.random.default_rng(1).normal([[0.0], [0.3]], [[0.1], [0.2]], (2, 6))
    main, check = (
        judge({"a": dict.fromkeys(range(6), 0), "b": dict(enumerate(gaps))}, "a", None)["b"] for gaps in (first, second)
    )
    expected = stats.ttest_ind(second, first, equal_var=False).confidence_interval()
    assert change_in_gap(check, main, 1) == pytest.approx((second.mean() - first.mean(), *expected))
