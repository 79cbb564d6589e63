import numpy as np
import pytest
from scipy import stats

from mini_transformer.analysis.stats import compare, detectable_effect, holm, lr_sensitivity


def by_seed(values):
    return dict(enumerate(values))


def test_equals_scipys_paired_test():
    base, arm = np.random.default_rng(0).normal(4, 0.01, (2, 5))
    found, expected = compare(by_seed(base), {"a": by_seed(arm - 0.05)})["a"], stats.ttest_rel(arm - 0.05, base)
    assert (found.p_holm, found.ci_low, found.ci_high) == pytest.approx(
        (expected.pvalue, *expected.confidence_interval())
    )
    assert found.verdict == "better" and compare(by_seed(arm - 0.05), {"a": by_seed(base)})["a"].verdict == "worse"


def test_holm():
    assert holm([0.01, 0.04, 0.03, 0.005, 0.6]) == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.6])


def test_published_detectable_effects():
    assert [detectable_effect(n, 0.05) for n in (3, 4, 5, 8)] == pytest.approx([3.26, 2.13, 1.68, 1.16], abs=0.006)


def test_2000_studies_with_no_true_difference():
    random, verdicts, covered = np.random.default_rng(0), [], []
    for _ in range(2000):
        seeds, arms = random.integers(3, 7), random.integers(2, 5)
        base, *others = 4 + random.normal(0, 0.02, seeds) + random.normal(0, 0.005, (arms, seeds))
        found = compare(by_seed(base), {str(i): by_seed(arm) for i, arm in enumerate(others)}).values()
        verdicts.append(any(d.verdict != "inconclusive" for d in found))
        covered += [d.ci_low <= 0 <= d.ci_high for d in found]
    print(f"Any verdict: {np.mean(verdicts):.2%}. Covered: {np.mean(covered):.2%}.")
    assert np.mean(verdicts) < 0.06 and np.mean(covered) == pytest.approx(0.95, abs=0.012)


def test_the_seeds_needed_give_80_percent_power():
    gaps = np.array([0.02, -0.01, 0.015, 0.0, 0.01])
    needed = compare(by_seed([0.0] * 5), {"a": by_seed(gaps)})["a"].seeds_needed
    trials = np.random.default_rng(0).normal(gaps.mean(), gaps.std(ddof=1), (4000, needed))
    assert np.mean(stats.ttest_1samp(trials, 0, axis=1).pvalue < 0.05) == pytest.approx(0.81, abs=0.03)


def test_twins_one_seed_and_survivors():
    base = by_seed([4.0, 4.1, 4.2, 4.3])
    found = compare(base, {"twin": base, "one": {0: 1.0}, "survivor": by_seed([3.0, 3.101, 3.2, None])})
    assert [d.verdict for d in found.values()] == ["inconclusive", "no verdict", "inconclusive"]


def test_lr_sensitivity_caps_a_loss_at_the_untrained_models():
    assert lr_sensitivity([3.0, 4.0, 9.0, None], 6.0) == (0 + 1 + 3 + 3) / 4
