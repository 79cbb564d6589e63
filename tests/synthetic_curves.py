"""Seeded loss curves whose truth is known, and how the detectors fare on them.

`python tests/synthetic_curves.py [COUNT]` prints the rates that docs/diagnostics.md sums up. A fault counts as
found only if the curve's one alarm is of the right kind in the right place. OLMo-core's rule needs just one flag there.
"""

import sys

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.signal import lfilter

from mini_transformer.monitor.events import replay

ALARMS = ("spike", "plateau", "rise", "diverged")
NOISES = ("normal", "heavy tails", "hard batches", "correlated")
FAULTS = ("sudden spike", "slow climb", "stall", "flat from 1,000")


def noise(random, kind, length):
    if kind == "heavy tails":
        return random.standard_t(3, length)
    values = random.normal(size=length)
    if kind == "hard batches":
        return values + (random.random(length) < 0.01) * random.exponential(5, length)
    return lfilter([0.8], [1, -0.6], values) if kind == "correlated" else values


def curve(family, seed):
    """Losses for steps from 1, and the first and last step at which the fault may be reported."""
    random = np.random.default_rng([seed, (NOISES + FAULTS).index(family)])

    def spread(low, high):
        return np.exp(random.uniform(np.log(low), np.log(high)))

    length = int(spread(300 if family in NOISES else 1500, 20_000))
    floor, scale, power, sd = random.uniform(1, 4), random.uniform(4, 9), random.uniform(0.2, 0.6), spread(0.01, 0.15)
    kind = family if family in NOISES else NOISES[seed % len(NOISES)]
    if family == "flat from 1,000":
        length, sd, kind = 1800, 0.05, "normal"
    steps = np.arange(1, length + 1)
    loss = floor + scale * (1 + steps / random.uniform(2, 20)) ** -power
    start = int(length * random.uniform(0.2, 0.7))
    since, height = steps - start, max(spread(0.1, 2) * loss[start], 6 * sd)
    if family == "sudden spike":
        loss += height * (since >= 0) * np.exp(-np.maximum(since, 0) / spread(10, 150))
        window = start - 25, start + 25
    elif family == "slow climb":
        rise = random.integers(50, 201)
        loss += height * np.interp(since, [0, rise, 2 * rise], [0, 1, 0])
        window = start - 25, start + rise
    elif family in FAULTS:
        start = 1000 if family == "flat from 1,000" else int(length * random.uniform(0.15, 0.35))
        loss[start:] = loss[start]
        window = start // 2, length
    else:
        window = None
    return loss + sd * noise(random, kind, length), window


def events_of(loss):
    return replay([{"step": step, "loss": value} for step, value in enumerate(loss.tolist(), 1)])


def ours(family, loss, window):
    """For a healthy curve, whether it raised an alarm. For a fault, whether its one alarm is the right one."""
    alarms = [event for event in events_of(loss) if event["kind"] in ALARMS]
    if window is None:
        return bool(alarms)
    kind = "spike" if family in FAULTS[:2] else "plateau"
    return len(alarms) == 1 and alarms[0]["kind"] == kind and window[0] <= alarms[0]["step"] <= window[1]


def olmo_core_flags(loss):
    """Steps whose loss is above the mean plus 6 sd of the 128 before."""
    before = sliding_window_view(loss[:-1], 128)
    return 129 + np.flatnonzero(loss[128:] > before.mean(1) + 6 * before.std(1, ddof=1))


def reduce_on_plateau_step(loss):
    """Where torch's ReduceLROnPlateau, at its defaults, first fires."""
    best, bad = np.inf, 0
    for step, value in enumerate(loss, 1):
        best, bad = (value, 0) if value < best * (1 - 1e-4) else (best, bad + 1)
        if bad > 10:
            return step
    return None


def table_row(family, count):
    hits = np.zeros(3)
    for seed in range(1000, 1000 + count):  # the rules were set on the seeds below these
        loss, window = curve(family, seed)
        low, high = window or (0, len(loss))
        flags, fired = olmo_core_flags(loss), reduce_on_plateau_step(loss)
        hits += ours(family, loss, window), ((low <= flags) & (flags <= high)).any(), low <= (fired or -1) <= high
    cells = [f"{share:.1%}" for share in hits / count]
    if family in FAULTS:
        cells[2 if family in FAULTS[:2] else 1] = ""
    return f"| {family} | {' | '.join(cells)} |"


if __name__ == "__main__":
    print("| Family | Ours | OLMo-core | ReduceLROnPlateau |\n|---|--:|--:|--:|")
    for name in NOISES + FAULTS:
        print(table_row(name, int(sys.argv[1]) if sys.argv[1:] else 1000), flush=True)
