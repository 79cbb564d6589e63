"""Ladders with a known multiplier. Run as a script, it prints the rates in docs/studies.md."""

import numpy as np

from mini_transformer import compare
from mini_transformer.stats.scaling import BaselineCurve

COMPUTE = np.array([1, 3.3, 9, 35]) * 1e11
NOISE = 0.01


def loss(compute):
    """Near a real ladder's 3.98, 3.65, 3.43 and 3.22."""
    return 2.75 + 1.23 * (compute / 1e11) ** -0.268


def rates(count, multipliers, seeds=3):
    """How often the intervals cover the truth, and how often the trend gets each word."""
    random, covered, words = np.random.default_rng(len(multipliers) + seeds), [], []
    compute = COMPUTE[: len(multipliers)]
    for _ in range(count):
        base, arm = (
            loss(c)[:, None] + random.normal(0, NOISE, (len(c), seeds)) for c in (compute, compute * multipliers)
        )
        curve = BaselineCurve(compute, base)
        rungs = {i: (compute[i], compare({"base": base[i], "arm": arm[i]}, "base")["arm"]) for i in range(len(compute))}
        found = [curve.multiplier(i, *rung) for i, rung in rungs.items()]
        covered += [interval.low <= true <= interval.high for interval, true in zip(found, multipliers)]
        words.append(curve.trend(rungs)[0])
    return np.mean(covered), {word: words.count(word) / count for word in ("grows", "holds", "fades", "unclear")}


if __name__ == "__main__":
    for rungs in 3, 4:
        for first, last in (1, 1), (1.1, 1.1), (1.5, 1.5), (1.1, 1), (1.5, 1):
            covered, words = rates(1000, np.geomspace(first, last, rungs))
            print(
                f"{rungs} rungs, {first} to {last}: covered {covered:.1%},",
                {word: f"{rate:.1%}" for word, rate in words.items()},
            )
