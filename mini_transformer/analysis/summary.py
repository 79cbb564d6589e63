"""A row of results.csv. docs/reference.md says what its columns mean."""

from dataclasses import asdict, dataclass
from statistics import fmean, stdev
from typing import Any

from mini_transformer.analysis.verdicts import Difference, Losses

SIZES = (
    *("params", "params_non_embedding", "params_active", "ffn_hidden", "ffn_share", "ffn_share_non_embedding"),
    *("flops_per_token", "tokens", "tokens_per_second"),
)


@dataclass(kw_only=True)
class Summary:
    variant: str
    n: int
    diverged: int
    lr: float | None = None
    loss_mean: float | None
    loss_sd: float | None
    diff: float | None
    ci_low: float | None
    ci_high: float | None
    p_holm: float | None
    verdict: str
    detectable: float | None
    seeds_needed: int | None
    lr_at_edge: bool = False
    lr_sensitivity: float | None = None
    params: int = 0  # this and the other sizes are 0 for another trainer's runs
    params_non_embedding: int = 0
    params_active: int = 0
    ffn_hidden: int | list[int] = 0
    ffn_share: float = 0.0
    ffn_share_non_embedding: float = 0.0
    flops_per_token: int = 0
    tokens: int = 0
    tokens_per_second: float = 0.0
    low: float | None
    high: float | None
    p: float | None
    cell: str = ""
    failed: int = 0
    tuned: str = ""
    tuning_runs: int = 0
    tuning_error: float
    holds_over_cells: bool | None
    first_diff: float | None  # of the win that a replication repeated
    metric: str = "loss"
    metric_mean: float | None
    metric_sd: float | None
    reason: str | None
    pairs: int  # the seeds that `diff` is over, as are the next three
    paired_mean: float | None
    paired_sd: float | None
    baseline_mean: float | None

    @property
    def row(self) -> dict[str, object]:
        return asdict(self) | ({} if self.params else dict.fromkeys(SIZES))


def summarise(name: str, losses: Losses, values: Losses, found: Difference, **more: Any) -> Summary:
    """`values` are those of the metric."""
    (loss_mean, loss_sd), (metric_mean, metric_sd) = mean_and_sd(losses), mean_and_sd(values)
    diverged = sum(loss is None for loss in losses.values())
    copied = "diff low high p ci_low ci_high p_holm verdict detectable seeds_needed tuning_error holds_over_cells"
    return Summary(
        variant=name,
        n=len(losses) - diverged,
        diverged=diverged,
        loss_mean=loss_mean,
        loss_sd=loss_sd,
        metric_mean=metric_mean,
        metric_sd=metric_sd,
        reason=found.reason,
        pairs=found.pairs,
        paired_mean=found.mean,
        paired_sd=found.sd,
        baseline_mean=found.baseline_mean,
        first_diff=found.first.diff if found.first else None,
        **{key: getattr(found, key) for key in copied.split()},
        **more,
    )


def mean_and_sd(values: Losses) -> tuple[float | None, float | None]:
    finite = [value for value in values.values() if value is not None]
    if not finite:
        return None, None
    return fmean(finite), stdev(finite) if len(finite) > 1 else None
