"""From the runs' details: where an arm's gap lies, and what its own parameters have learned."""

import math
from typing import NamedTuple

import numpy as np

from mini_transformer.analysis.judged import JudgedStudy
from mini_transformer.analysis.outcomes import StoredArm
from mini_transformer.analysis.verdicts import ALPHA, t_test


class BucketGap(NamedTuple):
    name: str
    tokens: int
    diff: float
    reach: float  # half the width of a plain 95% interval


def gaps_by_token(arm: StoredArm, base: StoredArm, kind: str) -> list[BucketGap]:
    """`kind` is `frequency` or `position`. Weighted by their tokens, the gaps average to the arm's whole gap."""
    stage = "replicate" if arm.difference.first else "confirm"
    ours, theirs = (
        {trial.seed: trial.folder.details["by_token"][kind] for trial in one.stage(stage) if trial.folder.details}
        for one in (arm, base)
    )
    seeds = sorted(ours.keys() & theirs.keys())[: arm.difference.pairs]
    if len(seeds) < 2 or arm.config.model.context != base.config.model.context:
        return []
    gaps = np.array([[a["loss"] - b["loss"] for a, b in zip(ours[seed], theirs[seed])] for seed in seeds])
    errors = gaps.std(0, ddof=1) / math.sqrt(len(seeds))
    return [
        BucketGap(bucket["name"], bucket["tokens"], float(mean), t_test(mean, error, len(seeds) - 1, ALPHA)[0])
        for bucket, mean, error in zip(ours[seeds[0]], gaps.mean(0), errors)
    ]


def learned_rows(study: JudgedStudy) -> list[dict[str, object]]:
    """The rows of learned.csv: each scalar or vector of each confirming run, at its start and at its end."""
    return [
        {"variant": arm.name, "seed": trial.seed, "tensor": name, "size": end["size"]}
        | {f"start_{key}": value for key, value in details["start"][name].items() if key != "size"}
        | {f"end_{key}": value for key, value in end.items() if key != "size"}
        for arm in study.arms
        for trial in arm.finished
        if (details := trial.folder.details)
        for name, end in details["end"].items()
    ]
