"""An arm's row of results.csv. docs/reference.md says what the columns mean."""

from statistics import fmean, stdev
from typing import Any

from mini_transformer.analysis.verdicts import Difference, Losses

ResultRow = dict[str, Any]
COLUMNS = (
    *("variant", "n", "diverged", "lr", "loss_mean", "loss_sd", "diff", "ci_low", "ci_high", "p_holm", "verdict"),
    *("detectable", "seeds_needed", "lr_at_edge", "lr_sensitivity", "params", "params_non_embedding", "params_active"),
    *("ffn_hidden", "ffn_share", "ffn_share_non_embedding", "flops_per_token", "tokens", "tokens_per_second"),
    *("low", "high", "p", "cell", "failed", "tuned", "tuning_runs", "tuning_error", "holds_over_cells", "first_diff"),
    *("metric", "metric_mean", "metric_sd", "reason", "pairs", "paired_mean", "paired_sd", "baseline_mean"),
)


def result_row(name: str, losses: Losses, values: Losses, gap: Difference, **more: object) -> ResultRow:
    """`values` are those of the metric. A column that is not worked out here or given is the gap's, or else empty."""
    diverged = sum(loss is None for loss in losses.values())
    row: ResultRow = {"variant": name, "n": len(losses) - diverged, "diverged": diverged, "failed": 0, "cell": ""}
    row |= {"metric": "loss", "tuned": "", "tuning_runs": 0, "lr_at_edge": False}
    row["loss_mean"], row["loss_sd"] = mean_and_sd(losses)
    row["metric_mean"], row["metric_sd"] = mean_and_sd(values)
    row |= {"paired_mean": gap.mean, "paired_sd": gap.sd, "first_diff": gap.first and gap.first.diff} | more
    return {column: row[column] if column in row else getattr(gap, column, None) for column in COLUMNS}


def mean_and_sd(values: Losses) -> tuple[float | None, float | None]:
    finite = [value for value in values.values() if value is not None]
    if not finite:
        return None, None
    return fmean(finite), stdev(finite) if len(finite) > 1 else None
