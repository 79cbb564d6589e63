import math

import numpy as np
import pytest

from helpers import rows, shared
from mini_transformer import compare
from mini_transformer.stats.scaling import BaselineCurve, fit_curve
from simulated_ladders import COMPUTE, loss, rates

WOBBLE = np.array([-1e-6, 0, 1e-6])


def gap(diff, sd=1e-6):
    return compare({"base": [0, 0, 0], "arm": [diff - sd, diff, diff + sd]}, "base")["arm"]


def test_marins_worked_example():
    compute = 1e18 * np.array([1, 4, 16, 64])
    losses = 1.6 + (3.0208 - 1.6) * (compute / compute[1]) ** -0.0941
    found = BaselineCurve(compute, losses[:, None] + WOBBLE).multiplier(1, compute[1], gap(2.9985 - 3.0208))
    assert found == pytest.approx((1.183,) * 3, abs=0.001)


@pytest.mark.parametrize(
    ("data", "misses"), [("rpj", (-0.11, 0.73)), ("rw_original", (-0.56, -1.6)), ("c4_original", (-0.78, -4.3))]
)
def test_gadres_large_models_are_predicted_as_published(data, misses):
    models = [
        row
        for row in rows(shared("scaling/gadre_overtraining_104.csv"))
        if row["dataset"] == data and float(row["chinchilla_multiplier"]) == 1
    ]
    compute, losses = np.array(
        sorted((6 * float(row["params"]) * float(row["tokens"]), float(row["c4_val_loss"])) for row in models)
    ).T
    predicted = fit_curve(compute[:4], losses[:4]).loss(compute[4:])[0]
    assert 100 * (predicted / losses[4:] - 1) == pytest.approx(misses, abs=0.05)


@pytest.mark.parametrize("count", [40, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("first", "last"), [(1, 1), (1.1, 1.1), (1.5, 1.5), (1.5, 1)])
def test_simulated_ladders(first, last, count):
    covered, words = rates(count, np.geomspace(first, last, 4))
    assert covered == pytest.approx(0.95, abs=0.02 if count > 100 else 0.045)
    assert (
        words["grows"] + words["fades"] <= (0.06 if count > 100 else 0.125) if first == last else words["fades"] > 0.6
    )


def test_the_interval_carries_the_baselines_slope():
    sure, unsure = (BaselineCurve(COMPUTE, loss(COMPUTE)[:, None] + WOBBLE * scale) for scale in (1, 3e4))
    narrow, wide = (curve.multiplier(3, COMPUTE[3], gap(-0.05)) for curve in (sure, unsure))
    assert narrow.high - narrow.low < 0.01 and wide.high - wide.low > 0.3 and wide.value == pytest.approx(narrow.value)


@pytest.mark.filterwarnings("error")
def test_two_seeds_with_rough_timings_give_an_open_interval():
    curve = BaselineCurve(COMPUTE, loss(COMPUTE)[:, None] + WOBBLE)
    of_two_seeds = compare({"base": [0, 0], "arm": [-0.01, 0.01]}, "base")["arm"]
    assert curve.multiplier(1, COMPUTE[1], of_two_seeds, cost_error=1) == (pytest.approx(1), 0, math.inf)


def test_an_arm_that_costs_more_is_worth_less():
    curve = BaselineCurve(COMPUTE, loss(COMPUTE)[:, None] + WOBBLE)
    assert curve.multiplier(1, 2 * COMPUTE[1], gap(0)).value == pytest.approx(0.5)
    assert curve.trend({i: (2 * COMPUTE[i], gap(0)) for i in range(4)})[0] == "holds"


@pytest.mark.parametrize("means", [[4, 3.8, 3.9], [4, 4.1, 4.2], [4, 3.999, 3.8]])
def test_no_multiplier_unless_the_baselines_loss_falls(means):
    curve = BaselineCurve(COMPUTE[:3], np.array(means)[:, None] + 1e4 * WOBBLE)
    assert curve.multiplier(0, COMPUTE[0], gap(-0.01)) is None and curve.trend({0: (1, gap(0)), 1: (1, gap(0))}) is None


def test_nothing_is_claimed_beyond_one_rung_past_the_data():
    curve = BaselineCurve(COMPUTE, loss(COMPUTE)[:, None] + WOBBLE)
    assert curve.multiplier(3, COMPUTE[3], gap(-1)) == (None, pytest.approx(35 / 9), math.inf)
    assert curve.multiplier(0, COMPUTE[0], gap(2)) == (None, 0, pytest.approx(1 / 3.3))
