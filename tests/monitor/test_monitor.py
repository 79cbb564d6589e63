import json
import math

import numpy as np
import pytest
import torch

from helpers import shared
from mini_transformer.monitor.events import Monitor, replay, spike_score
from mini_transformer.tools.diagnose import Asked, read_curve
from synthetic_curves import ALARMS, FAULTS, NOISES, curve, events_of, ours, reduce_on_plateau_step


def healthy(length=3000, sd=0.03):
    return 2 + 6 * (1 + np.arange(length) / 10) ** -0.4 + sd * np.random.default_rng(0).normal(size=length)


def kinds(events):
    return [event["kind"] for event in events]


@pytest.mark.parametrize("name", ["llmc_gpt2_124m", "modded_adamw_124m", "modded_opt_adam", "modded_1p5b_noisy"])
def test_no_alarm_on_healthy_public_curves(name):
    assert not set(kinds(read_curve(shared(f"curves/{name}.csv"), Asked()).events)) & set(ALARMS)


def test_k2s_spikes():
    events = read_curve(shared("curves/k2_65b_sampled.csv"), Asked()).events

    def near(step):
        return kinds(event for event in events if event["step"] - 100 <= step <= event["end_step"] + 100)

    assert [near(step) for step in (80409, 83789, 92000, 150640)] == [["spike"]] * 4
    assert all(near(step) in (["spike"], ["outlier"]) for step in (7391, 23400, 55931, 59680, 71515))


@pytest.mark.parametrize("count", [5, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", NOISES + FAULTS)
def test_synthetic_curves(family, count):
    hits = sum(ours(family, *curve(family, seed)) for seed in range(1000, 1000 + count))
    assert hits <= count // 100 if family in NOISES else count - hits <= math.ceil(count / 20)


def test_a_spike_is_one_episode_and_a_lone_jump_an_outlier():
    loss = healthy()
    loss[999] += 1
    loss[1999:2099] += np.linspace(2, 0, 100)
    outlier, spike = events_of(loss)
    assert (outlier["kind"], outlier["step"], outlier["end_step"]) == ("outlier", 1000, 1000)
    assert (spike["kind"], spike["step"], spike["recovered"]) == ("spike", 2000, True)
    assert spike["height"] == pytest.approx(2, abs=0.1) and 2080 < spike["end_step"] < 2110


def test_divergence_finite_or_not():
    loss = healthy()
    loss[1999:] += 4
    spike, diverged = events_of(loss)
    assert (spike["recovered"], diverged["kind"], diverged["step"]) == (False, "diverged", 2000)
    assert kinds(events_of(np.append(healthy(), math.nan))) == ["diverged"]


def test_a_plateau_has_an_end_and_a_stall_is_not_the_end_of_a_schedule():
    noise, steps = 0.03 * np.random.default_rng(0).normal(size=4000), np.arange(1, 4001)
    loss = np.interp(steps, [1, 500, 2500, 4000], [6, 4, 4, 2]) + noise
    (plateau,) = events_of(loss)
    assert 450 < plateau["step"] < 700 and 2400 < plateau["end_step"] < 2750
    for late_lr, cause in (1.0, "stall"), (0.01, "schedule"):
        rows = [{"step": s, "loss": y, "lr": 1.0 if s < 450 else late_lr} for s, y in zip(range(1, 2001), loss)]
        assert [event["cause"] for event in replay(rows)] == [cause]


def test_overfitting_is_its_own_event():
    rows = [{"step": step, "loss": loss} for step, loss in enumerate(healthy(), 1)]
    for row in rows[99::100]:
        row["val_loss"] = 3 + abs(row["step"] - 1000) / 2000
    assert [(event["kind"], event["step"]) for event in replay(rows)] == [("overfit", 1000)]


@pytest.mark.parametrize("family", FAULTS)
def test_state_survives_json_at_any_step(family):
    loss, monitor = curve(family, 3)[0], Monitor()
    for step, value in enumerate(loss.tolist(), 1):
        monitor.update(step, value)
        if step % 149 == 0:
            state, monitor = json.dumps(monitor.state_dict()), Monitor()
            monitor.load_state_dict(json.loads(state))
    assert monitor.events == events_of(loss) != []


def test_the_spike_score_is_olmo_2s():
    values = np.random.default_rng(0).standard_t(2, 6000)
    far = [abs(values[i] - values[i - 1000 : i].mean()) >= 7 * values[i - 1000 : i].std() for i in range(1000, 6000)]
    assert spike_score(values.tolist()) == pytest.approx(100 * np.mean(far)) and any(far)
    assert spike_score(values[:1000].tolist()) is None


def test_the_peer_in_the_docs_table_is_torchs_rule():
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    rates = [scheduler.step(loss) or optimizer.param_groups[0]["lr"] for loss in healthy()]
    assert reduce_on_plateau_step(healthy()) == rates.count(1.0) + 1


def test_a_loss_stuck_at_zero_has_diverged_and_one_that_learned_its_way_there_has_not():
    assert [(e["kind"], e["step"]) for e in events_of(np.append(healthy(), np.zeros(50)))] == [("diverged", 3001)]
    assert "diverged" not in kinds(events_of(np.round(5 * np.exp(-np.arange(2000) / 100), 4)))


def test_a_long_slow_rise():
    steps = np.arange(100_000, 145_000, 50)
    loss = 3.5 + 0.14 * np.log2(steps / 100_000) + 0.03 * np.random.default_rng(0).normal(size=len(steps))
    (event,) = replay([{"step": step, "loss": value} for step, value in zip(steps.tolist(), loss.tolist())])
    assert event["kind"] == "rise" and event["rate"] == pytest.approx(-0.14, abs=0.04)


def test_a_new_spike_during_a_slow_recovery_is_its_own():
    loss = healthy()
    loss[999:] += 4 * np.exp(-np.arange(2001) / 200)
    loss[1299:1309] += 2
    assert [(event["kind"], event["step"]) for event in events_of(loss)] == [("spike", 1000), ("spike", 1300)]


@pytest.mark.parametrize(("rate", "expected"), [(0.2, []), (0, ["plateau"])])
def test_validation_loss_that_still_falls_rules_out_a_plateau(rate, expected):
    loss = healthy()
    loss[600:] += healthy(sd=0)[600] - healthy(sd=0)[600:]
    rows = [{"step": step, "loss": value} for step, value in enumerate(loss, 1)]
    for row in rows[249::250]:
        row["val_loss"] = 5 - rate * math.log2(row["step"])
    assert kinds(replay(rows)) == expected


def test_noisy_validation_loss_is_not_overfitting():
    noise = 0.03 * np.random.default_rng(1).normal(size=3000)
    rows = [{"step": step, "loss": loss} for step, loss in enumerate(healthy(), 1)]
    for row, value in zip(rows[49::50], (healthy(sd=0) + noise)[49::50]):
        row["val_loss"] = value
    assert "overfit" not in kinds(replay(rows))


def test_overfitting_is_found_in_ten_evaluations():
    validation = [4.0, 2.6, 2.2, 2.05, 2.0, 2.01, 2.04, 2.09, 2.13, 2.18]
    rows = [{"step": 500 * i, "loss": 0.5 + 3.5 / (1 + i), "val_loss": loss} for i, loss in enumerate(validation)]
    assert [(event["kind"], event["step"]) for event in replay(rows)] == [("overfit", 2000)]


def test_a_spike_on_the_raised_level_that_another_left():
    loss = healthy(sd=0.02)
    loss[999:] += 0.3 + np.exp(-np.arange(2001) / 15)
    loss[1199:] += 0.5 * np.exp(-np.arange(1801) / 20)
    first, second = events_of(loss)
    assert [(event["kind"], event["step"]) for event in (first, second)] == [("spike", 1000), ("spike", 1200)]
    assert second["height"] == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize("every", [200, 1000, 5000])
def test_a_power_law_of_two_million_steps_has_no_plateau_until_it_stops(every):
    steps = np.arange(every, 2_000_001, every)
    noise = 0.03 * np.random.default_rng(1000).normal(size=len(steps))
    for last, expected in (math.inf, []), (30_000, ["plateau"]):
        loss = 2 + 5 * np.minimum(steps, last) ** -0.3 + noise
        assert kinds(replay({"step": int(step), "loss": value} for step, value in zip(steps, loss))) == expected
