"""Studies with known answers. Run as a script, it prints the rates in docs/statistics.md."""

import numpy as np

from mini_transformer.analysis.verdicts import DECIDED, compare, judge, look_counts


def studies(count, means, seeds, sds=None):
    """Tables of losses, in sds of a run. Arm 0 is the baseline, and a seed's luck is shared by all arms."""
    random, sds = np.random.default_rng([len(means), seeds]), np.array(sds or [1] * len(means))[:, None]
    for _ in range(count):
        table = np.array(means)[:, None] + 2 * random.normal(size=seeds) + sds * random.normal(size=(len(means), seeds))
        yield dict(enumerate(table))


def any_verdict(found, verdicts=("better", "worse")):
    return any(difference.verdict in verdicts for difference in found.values())


def false_verdicts(count, arms, seeds, noisy=None):
    sds = [3 if arm == noisy else 1 for arm in range(arms)]
    return np.mean([any_verdict(compare(table, 0)) for table in studies(count, [0] * arms, seeds, sds)])


def power(count, arms=10, seeds=5, gap=3, wild=False):
    means, sds = [0, -gap, *[0] * (arms - 3), 100 if wild else 0], [*[1] * (arms - 1), 20 if wild else 1]
    return np.mean([compare(table, 0)[1].verdict == "better" for table in studies(count, means, seeds, sds)])


def stop_early(table, margin=None, seeds=3, max_seeds=12):
    """As a study goes: the verdicts, and the runs that they took."""
    looks, known, going = look_counts(seeds, max_seeds), {}, list(table)
    for count in looks:
        known |= {arm: dict(enumerate(table[arm][:count])) for arm in going}
        found = judge(known, 0, margin, looks)
        going = [0, *(arm for arm, difference in found.items() if difference.verdict not in DECIDED)]
        if going == [0]:
            break
    return found, sum(map(len, known.values()))


def false_when_stopping(count, arms):
    return np.mean([any_verdict(stop_early(table)[0]) for table in studies(count, [0] * arms, 12)])


def false_equivalents(count, arms, margin=3):
    tables = studies(count, [0, *[margin] * (arms - 1)], 12)
    return np.mean([any_verdict(stop_early(table, margin)[0], ["equivalent"]) for table in tables])


def cost_of_stopping(count, arms):
    """With half the arms 4 sds away and one 1.5: the share of runs saved, and the power with and without stopping."""
    means = [0, -1.5, *[4] * (arms // 2), *[0] * (arms - 2 - arms // 2)]
    outcomes = [(*stop_early(table), compare(table, 0)) for table in studies(count, means, 12)]
    saved = 1 - np.mean([runs for _, runs, _ in outcomes]) / (12 * arms)
    return saved, *(np.mean([outcome[i][1].verdict == "better" for outcome in outcomes]) for i in (0, 2))


if __name__ == "__main__":
    import sys

    count = int(sys.argv[1]) if sys.argv[1:] else 10_000
    for arms in 3, 10:
        for seeds in 3, 5:
            rates = ", ".join(f"{false_verdicts(count, arms, seeds, noisy):.1%}" for noisy in (None, 1, 0))
            print(f"{arms} arms, {seeds} seeds. False verdicts, then with a noisy arm and a noisy baseline: {rates}")
        tame, wild = power(count, arms), power(count, arms, wild=True)
        print(f"{arms} arms, 5 seeds. Power at 3 sds: {tame:.1%}; beside a wild arm: {wild:.1%}")
    count //= 5
    for arms in 2, 4, 10:
        print(f"{arms} arms, 3 to 12 seeds. False verdicts: {false_when_stopping(count, arms):.1%}.", end=" ")
        print(f"False equivalents: {false_equivalents(count, arms):.1%}.")
    for arms in 4, 10:
        print(arms, "arms. Runs saved: {:.1%}. Power: {:.1%}, against {:.1%}.".format(*cost_of_stopping(count, arms)))
