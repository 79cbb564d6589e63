import math

import numpy as np
import pytest

from mini_transformer.stats.tuning import fitted_lr, lr_regret, lr_sensitivity, next_lrs, open_side, option_regret


def parabola(best, lrs=(0.01, 0.02, 0.04), curvature=0.029):
    return {lr: 3 + curvature * math.log2(lr / best) ** 2 for lr in lrs}


@pytest.mark.parametrize("best", [0.0162, 0.02, 0.0251])
@pytest.mark.parametrize("lrs", [(0.01, 0.02, 0.04), (0.003, 0.01, 0.03, 0.1), (0.005, 0.01, 0.02, 0.04, 0.08)])
def test_the_fit_finds_the_vertex_of_a_parabola(best, lrs):
    assert fitted_lr(parabola(best, lrs)) == pytest.approx(best)


def searched(loss, grid=(0.02, 0.04, 0.08)):
    curve, lrs = {}, grid
    while lrs:
        curve |= {lr: loss(lr) for lr in lrs}
        lrs = next_lrs(curve)
    return curve


@pytest.mark.parametrize("best", [1e-5, 0.0007, 0.03, 0.07, 5.0])
@pytest.mark.parametrize("grid", [(0.02, 0.04, 0.08), (1e-4, 1e-3, 1e-2), (0.03, 0.033)])
def test_the_search_goes_on_until_the_best_lr_is_bracketed(best, grid):
    curve = searched(lambda lr: parabola(best, [lr])[lr], grid)
    assert open_side(curve) is None and fitted_lr(curve) == pytest.approx(best, rel=0.01)
    assert min(curve) < best / 5 and len(curve) >= 6


def test_the_search_leaves_a_false_dip():
    """SwiGLU's real curve under AdamW. Its dip at 0.04 is in the middle of the grid."""
    lrs, losses = 0.000625 * 2.0 ** np.arange(8), [5.139, 4.770, 4.500, 4.517, 4.678, 5.042, 4.860, 5.315]
    curve = searched(lambda lr: np.interp(np.log(lr), np.log(lrs), losses, left=5.5))
    assert 0.0025 <= fitted_lr(curve) <= 0.005


def test_it_follows_a_dip_that_starts_out_higher_than_the_false_one():
    curve = searched(lambda lr: min(0.02 * math.log2(lr / 2e-4) ** 2, 0.25 + 0.1 * math.log2(lr / 0.04) ** 2))
    assert fitted_lr(curve) == pytest.approx(2e-4, rel=0.01)


@pytest.mark.parametrize("over", [math.inf, 4.5])
def test_a_cliff_is_left_out_of_the_fit_and_never_approached_untried(over):
    curve = parabola(0.03, (0.00125, 0.005, 0.01, 0.02)) | {0.04: over}
    assert (fitted_lr(curve), next_lrs(curve)) == (0.02, [0.0283])
    assert fitted_lr(parabola(0.017, (0.005, 0.01, 0.02)) | {0.04: over}) == 0.017


def test_the_regret_of_a_well_measured_curve_is_the_true_one():
    curve = parabola(0.027, np.geomspace(0.01, 0.08, 10))
    for lr in 0.015, 0.027, 0.04:
        assert lr_regret(curve, lr, 0.0005).mean == pytest.approx(parabola(0.027, [lr])[lr] - 3, abs=0.001)


def test_the_regret_has_the_unit_of_the_loss_and_grows_at_an_edge():
    curve = parabola(0.023)
    regret = lr_regret(curve, 0.023, 0.01)
    scaled = lr_regret({lr: 100 * loss - 7 for lr, loss in curve.items()}, 0.023, 1)
    assert scaled == pytest.approx((100 * regret.mean, 1e4 * regret.variance))
    assert lr_regret(parabola(0.1), 0.04, 0.01).mean > 5 * regret.mean


def test_the_regret_of_a_tie_between_two_options():
    """The mean of max(0, x) for a normal x of variance 2 is 1 / sqrt(pi)."""
    assert option_regret([3, 3, math.inf], 1).mean == pytest.approx(math.pi**-0.5, rel=0.06)
    assert option_regret([3, 4], 0.01) == (0, 0)


def test_lr_sensitivity_caps_a_loss_at_the_untrained_models():
    assert lr_sensitivity([3.0, 4.0, 9.0, None], 6.0) == (0 + 1 + 3 + 3) / 4


def test_a_search_that_no_curve_explains_is_not_taken_to_be_precise():
    """A real one, whose run at 0.03 was unlucky. Fresh seeds put the cost of the LR that it chose at about 0.01."""
    curve = {0.0075: 3.4485, 0.015: 3.3701, 0.03: 3.3836, 0.06: 3.3777}
    regret = lr_regret(curve, 0.0191, noise=0.003)
    assert regret.mean + 2 * regret.variance**0.5 > 0.01
