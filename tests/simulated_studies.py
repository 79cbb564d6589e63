"""Whole studies with known answers, tuning included. Run as a script, it prints the rates in docs/statistics.md."""

import itertools
import math
import sys
import zlib
from collections import defaultdict

import numpy as np
from scipy.special import ndtri

from mini_transformer import run_custom_study
from mini_transformer.stats.arm import Arm
from mini_transformer.stats.design import Design
from mini_transformer.stats.search import Search
from mini_transformer.stats.verdicts import judge, look_counts

SD, CURVATURE, LRS = 0.011, 0.029, [0.01, 0.02, 0.04]  # as measured on a GPT of width 32
# The loss above an arm's best, at d doublings from its best LR. None is a run that diverges.
CURVES = {
    "parabola": lambda d: CURVATURE * d**2,
    "lopsided": lambda d: CURVATURE * d**2 * (1.5 if d < 0 else 0.2),
    "cliff": lambda d: CURVATURE * d**2 if d < 0.75 else None,
    "steep, then level": lambda d: 0.05 * (1 - math.exp(-d)) ** 2,
    "V": lambda d: 0.025 * abs(d),
    "a false dip": lambda d: min(CURVATURE * (d + 3.6) ** 2, 0.3 + CURVATURE * d**2),
    # These took no part in setting the method.
    "quartic": lambda d: 0.02 * d**4,
    "hyperbola": lambda d: 0.05 * (math.hypot(d, 1) - 1),
    "gentle, then steep": lambda d: 0.04 * (math.exp(d) - d - 1),
    "a step up": lambda d: CURVATURE * d**2 + 0.3 * (d > 0.6),
    "V, then steep": lambda d: 0.025 * abs(d) + 0.05 * max(abs(d) - 1.5, 0) ** 2,
}
# Curves on which some runs are lucky. Each also gets a run's own uniform draw.
ERRATIC = {
    "one in six escapes a step up": lambda d, u: CURVATURE * d**2 if d < 0.5 else 0.3 if u > 1 / 6 else -0.03,
    "one in six escapes, far above the best": lambda d, u: (
        min(0.1 * (d + 3) ** 2, 0.4) if d < -1.5 or u > 1 / 6 else -0.05
    ),
    "noisier with the LR": lambda d, u: 0.05 * (d + 2) ** 2 if d < -2 else (d + 2) * (0.1 + 0.06 * ndtri(u)),
    "one in six escapes a parabola": lambda d, u: CURVATURE * (d + 2) ** 2 if d < -1 or u > 1 / 6 else -0.01,
    "one in three escapes a shelf": lambda d, u: (
        CURVATURE * (d + 1.5) ** 2 if d < -0.3 else 0.25 if u > 1 / 3 else -0.01
    ),
    "escapes of any depth": lambda d, u: CURVATURE * (d + 3) ** 2 * (1 if d < -2 or u > 1 / 6 else 12 * u - 1),
    # These took no part in setting the method.
    "one in six escapes a wall": lambda d, u: CURVATURE * (d + 1) ** 2 if d < 0 else 1 if u > 1 / 6 else -0.02,
    "one in six escapes a V": lambda d, u: 0.06 * abs(d + 2.5) if d < -1.5 or u > 1 / 6 else -0.03,
}
# GELU's loss above its best in study=quick, by the log2 of its gain. Each is the mean of eight seeds.
GAIN_CURVE = {-1.32: 0.073, -0.66: 0.0235, 0: 0.0041, 0.66: 0, 1.32: 0.0045, 1.98: 0.0092, 2.64: 0.0139, 3.97: 0.0179}
GAINS = [0.4, 2.5, 6.25]


class World:
    """A trainer. Arm 0 is the baseline. Arms with the same number in `draws` share nearly all their luck.

    With `scaled`, the arms are one FFN at scales up to 2.5 times apart from GELU's, and each gain has its own luck.
    """

    def __init__(self, random, means, curve="parabola", sds=None, draws=None, scaled=False):
        self.means, self.curve, self.runs = means, curve, 0
        self.sds, self.draws = sds or [1] * len(means), draws or range(len(means))
        # The best LRs lie 0.3 doublings apart, anywhere between two points of the grid.
        self.best = random.uniform(-0.5, 0.5) + 0.3 * (random.permutation(max(self.draws) + 1) % 3 - 1)
        self.scales = random.uniform(-1.32, 1.32, len(means)) if scaled else None
        self.luck, self.fortune = defaultdict(random.normal), defaultdict(random.random)

    def __call__(self, arm, lr, seed, gain=1):
        self.runs += 1
        draw = self.draws[arm]
        d = math.log2(lr / LRS[1]) - self.best[draw]
        above_best = (
            CURVES[self.curve](d) if self.curve in CURVES else ERRATIC[self.curve](d, self.fortune[arm, lr, seed])
        )
        if above_best is None:
            return None
        if self.scales is not None:
            above_best += np.interp(math.log2(gain) + self.scales[arm], list(GAIN_CURVE), list(GAIN_CURVE.values()))
        shared = self.luck[draw, seed, (lr, gain) if seed == 0 else None]
        own = (shared + 0.1 * self.luck["own", arm, seed, lr, gain]) / 1.01**0.5
        return 3.4 + above_best + SD * (self.means[arm] + 2 * self.luck[seed] + self.sds[arm] * own)


def studies(count, means, lrs=LRS, curve="parabola", sds=None, draws=None, gains=False, **options):
    """The verdicts of each study, and the runs that it took. `means` are in sds of a run."""
    random = np.random.default_rng([6, count, zlib.crc32(repr((means, lrs, curve, sds, draws, options)).encode())])
    for _ in range(count):
        world = World(random, means, curve, sds, draws, scaled=gains)
        if np.isscalar(lrs):  # the verdict is then about that LR, so the arms are made equal there
            world.best[:] = 0
        found = with_gains(world, **options) if gains else run_custom_study(world, range(len(means)), lrs, **options)
        yield found, world.runs


def with_gains(world, seeds=5, max_seeds=None, margin=None):
    """As `run_custom_study`, with the gain searched after the LR."""
    arms = [Arm(arm, 0, Search({"": LRS}, gains=GAINS)) for arm in range(len(world.means))]
    design = Design(arms, look_counts(seeds, max_seeds), margin)
    return design.verdicts(drive(design, lambda run: world(run.arm, run.lr, run.seed, run.gain) or math.inf))


def rate_of_any(verdicts, outcomes):
    return np.mean([any(arm.verdict in verdicts for arm in found.values()) for found, _ in outcomes])


def false_verdicts(count, arms, **world):
    return rate_of_any(("better", "worse"), studies(count, [0] * arms, **world))


def false_equivalents(count, arms, **world):
    """With every arm at the edge of the margin."""
    return rate_of_any(("equivalent",), studies(count, [0, *[3] * (arms - 1)], margin=3 * SD, **world))


def power(count, arms, gap=3, **world):
    """How often arm 1 is found to be better, and the mean number of runs."""
    outcomes = list(studies(count, [0, -gap, *[0] * (arms - 2)], **world))
    return np.mean([found[1].verdict == "better" for found, _ in outcomes]), np.mean([runs for _, runs in outcomes])


def kept_in_a_loop(count, ideas, gap=0):
    """The share of loops that keep any of their ideas, each tried against one stored baseline and then replicated."""
    random, kept = np.random.default_rng([2, count, ideas, gap]), 0
    for _ in range(count):
        world = World(random, [0, *[-gap] * ideas])
        attempts = (run_custom_study(world, [0, idea], LRS, replicate=True)[idea] for idea in range(1, ideas + 1))
        kept += any(found.verdict == "better" for found in attempts)
    return kept / count


def drive(design, loss):
    """Makes the design's runs, and returns the results that its verdicts rest on."""
    results = {}
    while (course := design.follow(results)).next_runs:
        results |= {run: loss(run) for run in reversed(course.next_runs)}
    return course.standing


def false_pairs(count, arms, looks, curve="parabola"):
    """The share of studies of equal arms in which any pair gets a false verdict, under study.pairs=all."""
    random, false = np.random.default_rng([3, count, arms, *looks]), 0
    design = Design([Arm(str(arm), "0", Search({"": LRS})) for arm in range(arms)], looks, all_pairs=True)
    for _ in range(count):
        world = World(random, [0] * arms, curve)
        results = drive(design, lambda run, world=world: world(int(run.arm), run.lr, run.seed) or math.inf)
        false += any(gap.verdict in ("better", "worse") for gap in design.gaps(results).values())
    return false / count


def count_verdicts(count, seeds, draw, ratio=1):
    """How often an arm with `ratio` times the baseline's events is called better, and worse."""
    random = np.random.default_rng([4, count, seeds])
    tables = (
        {arm: dict(enumerate(draw(random, rate, seeds))) for arm, rate in (("a", 1), ("b", ratio))}
        for _ in range(count)
    )
    verdicts = [judge(table, "a", None, counts=True)["b"].verdict for table in tables]
    return verdicts.count("better") / count, verdicts.count("worse") / count


COUNTS = {
    "rare": lambda random, rate, seeds: random.poisson(0.3 * rate, seeds),
    "common": lambda random, rate, seeds: random.poisson(5 * rate, seeds),
    "in bursts": lambda random, rate, seeds: random.poisson(random.gamma(0.5, 4 * rate, seeds)),
    "yes or no": lambda random, rate, seeds: random.binomial(1, 0.2 * rate, seeds),
}
UNEQUAL = {  # with five seeds
    "3 arms, one 3x noisier": {"arms": 3, "sds": [1, 3, 1]},
    "3 arms, the baseline 3x noisier": {"arms": 3, "sds": [3, 1, 1]},
    "10 arms, the baseline 3x noisier": {"arms": 10, "sds": [3, *[1] * 9]},
    "a sweep of 5 that share their luck": {"arms": 6, "draws": [0, *[1] * 5]},
    "4 that share the baseline's luck, and 1 apart": {"arms": 6, "draws": [*[0] * 5, 1]},
    "10 arms": {"arms": 10},
}
SHARED_LUCK = {"arms": 8, "draws": [*[0] * 5, 1, 2, 3], "seeds": 3, "lrs": 0.02}

if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 1000
    for gains, curve in itertools.product((True, False), CURVES | ERRATIC):
        world, name = {"curve": curve, "gains": gains}, f"{curve}, with the gain" if gains else curve
        false = ", ".join(f"{false_verdicts(count, 3, seeds=seeds, **world):.1%}" for seeds in (5, 12, 30))
        found, runs = power(count, 3, **world)
        print(f"{name}: false at 5, 12 and 30 seeds {false}; power {found:.0%} in {runs:.1f} runs", flush=True)
    for name, world in UNEQUAL.items():
        tuned, fixed = (false_verdicts(count, lrs=lrs, **world) for lrs in (LRS, 0.02))
        print(f"{name}: false {tuned:.1%}; with the LR given {fixed:.1%}", flush=True)
    print(f"10 arms: power {power(count, 10)[0]:.0%}; with the LR given {power(count, 10, lrs=0.02)[0]:.0%}")
    print(f"3 seeds, 4 that share the baseline's luck and 3 apart: false {false_verdicts(count, **SHARED_LUCK):.1%}")
    early, count = {"seeds": 3, "max_seeds": 12}, count // 5  # these are slow
    false, equivalent = false_verdicts(count, 4, **early), false_equivalents(count, 4, **early)
    print(f"4 arms, 3 to 12 seeds: false {false:.1%}; falsely equivalent {equivalent:.1%}", flush=True)
    for looks, times in ([5], 5), ([4, 6, 9, 14], 1):
        print(f"All pairs of 5 arms, {looks} seeds: false {false_pairs(times * count, 5, looks):.1%}", flush=True)
    for name, draw in COUNTS.items():
        false = ", ".join(f"{sum(count_verdicts(5 * count, seeds, draw)):.1%}" for seeds in (4, 10, 30))
        print(
            f"Counts, {name}: false {false}; four times as many found {count_verdicts(5 * count, 10, draw, 4)[1]:.0%}"
        )
    print(f"Loops with replication: of 20 placebos one is kept in {kept_in_a_loop(count, 20):.1%}", flush=True)
    print(f"A gain of 4 sd is kept in {kept_in_a_loop(count, 1, gap=4):.1%}")
