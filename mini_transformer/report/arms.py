"""An arm of a stored study, with its runs and its row of results.csv."""

from collections import defaultdict
from dataclasses import asdict, dataclass, field
from functools import cached_property
from operator import attrgetter
from statistics import fmean, stdev
from typing import Any

from mini_transformer.config.schema import PART_KEYS, Config, flatten
from mini_transformer.errors import Note
from mini_transformer.stats.arm import Arm
from mini_transformer.stats.search import GainCurve, PlannedRun, Results, gain_curves, tuning_curves
from mini_transformer.stats.tuning import lr_sensitivity, open_side
from mini_transformer.stats.verdicts import Difference, Losses
from mini_transformer.storage.folder import RunFolder
from mini_transformer.storage.records import Result, Score, StepRow, Treatment, steady_speed
from mini_transformer.study.records import JUDGED, StudyRun, for_design, measured

ResultRow = dict[str, Any]
COLUMNS = (
    *("variant", "n", "diverged", "lr", "loss_mean", "loss_sd", "diff", "ci_low", "ci_high", "p_holm", "verdict"),
    *("detectable", "seeds_needed", "lr_at_edge", "lr_sensitivity", "params", "params_non_embedding", "params_active"),
    *("ffn_hidden", "ffn_share", "ffn_share_non_embedding", "flops_per_token", "tokens", "tokens_per_second"),
    *("low", "high", "p", "cell", "failed", "tuned", "tuning_runs", "tuning_error", "holds_over_cells", "first_diff"),
    *("metric", "metric_mean", "metric_sd", "reason", "pairs", "paired_mean", "paired_sd", "baseline_mean"),
    *("gain", "val_loss_mean"),
)


@dataclass
class Trial(StudyRun):
    """A run of a study, with its folder. One that has not ended has the status `failed` or `interrupted`."""

    folder: RunFolder = field(kw_only=True)

    @cached_property
    def result(self) -> Result:
        return self.folder.result or Result(status="failed", val_loss=None, test_loss=None, events={})

    @cached_property
    def metrics(self) -> list[StepRow]:
        return self.folder.require_metrics(self.result.steps, "redo the run")

    @cached_property
    def speed(self) -> float:
        """Tokens a second. It is read from the log, since earlier releases stored a mean."""
        return steady_speed(self.metrics)

    @property
    def status(self) -> str:
        return self.result.status

    @property
    def ended(self) -> bool:
        return self.status in ("finished", "diverged")


@dataclass(kw_only=True)
class StoredArm(Arm):
    """An arm, with its runs and its gap to the baseline."""

    label: str  # its name without its cell
    cell: str
    index: int  # of its label, which decides its colour
    cell_index: int
    trials: list[Trial]
    split: str = "test"
    metric: Score = Score()
    difference: Difference = field(default_factory=Difference)

    @property
    def name_with_lr(self) -> str:
        return f"{self.name} ({self.example.lr:g})" if self.example.lr else self.name

    def stage(self, name: str) -> list[Trial]:
        return [trial for trial in self.trials if trial.stage == name and trial.ended]

    @property
    def finished(self) -> list[Trial]:
        return [trial for trial in self.stage("confirm") if trial.status == "finished"]

    @property
    def losses(self) -> Losses:
        return {trial.seed: trial.result[f"{self.split}_loss"] for trial in self.stage("confirm")}

    @property
    def val_losses(self) -> Losses:
        return {trial.seed: trial.result.val_loss for trial in self.stage("confirm")}

    def values(self, score: Score, stage: str = "confirm") -> Losses:
        return {trial.seed: measured(trial.folder, score, self.split) for trial in self.stage(stage)}

    def events(self, kind: str) -> list[int]:
        """The count of each confirming run that recorded such events."""
        return [trial.result.events[kind] for trial in self.stage("confirm") if kind in trial.result.events]

    @cached_property
    def results(self) -> Results:
        """Those that the design judges it by."""
        found: dict[PlannedRun, float] = {}
        for trial in self.trials:
            found |= for_design(trial.run, trial.folder, self.split, self.metric)
            if trial.seeds_gave is not None:
                found[trial.run] = trial.seeds_gave
        return found

    @property
    def failed(self) -> list[Trial]:
        """The runs after tuning that raised an error, were killed, or have not ended yet."""
        return [trial for trial in self.trials if trial.stage in JUDGED and not trial.ended]

    @property
    def control_kind(self) -> str | None:
        """What a control does without."""
        if not self.params["ffn"]:
            return "FFN"
        if self.config.ffn.label == "linear":
            return "nonlinearity"
        return None

    @property
    def lr_search(self) -> list[Trial]:
        """The tuning runs with the options that were chosen, by rising LR. One may have raised an error at a cliff."""
        trials = [trial for trial in self.trials if (trial.stage, trial.tuned) == ("tune", self.example.tuned)]
        trials = [trial for trial in trials if trial.gain == 1 and (trial.ended or trial.folder.raised)]
        return sorted(trials, key=lambda trial: trial.lr)

    @property
    def option_search(self) -> dict[str, dict[object, list[Trial]]]:
        """Groups the tuning runs by each key of study.tune, and then by that key's value."""
        found: dict[str, dict[object, list[Trial]]] = defaultdict(lambda: defaultdict(list))
        for trial in self.stage("tune"):
            for key, value in flatten(asdict(trial.folder.config)).items() if trial.tuned else []:
                if f" {key.split('.')[-1]}=" in f" {trial.tuned}":
                    found[key][value if isinstance(value, int | float) else str(value)].append(trial)
        return {key: by_value for key, by_value in found.items() if len(by_value) > 1}

    @property
    def lr_at_edge(self) -> bool:
        curves = tuning_curves(self.results)[self.name]
        return bool(self.stage("confirm") and open_side(curves.get(self.example.tuned, {})))

    @property
    def gain_search(self) -> GainCurve:
        """The tuning result at each gain, with the sign of a loss."""
        return gain_curves(self.results)[self.name]

    @property
    def speed(self) -> float:
        """Tokens a second in its fastest run, which is the one that other work disturbed least."""
        alike = [trial for trial in self.trials if trial.status == "finished" and trial.tuned == self.example.tuned]
        return max(trial.speed for trial in alike or [self.example])

    @property
    def refusal(self) -> str | None:
        """One run that saw its targets casts doubt on all of the arm's."""
        return next((trial.result.reason for trial in self.trials if trial.status == "refused"), None)

    @property
    def example(self) -> Trial:
        """Returns one run, from which to read what all of the arm's runs have in common."""
        return (self.stage("confirm") or self.stage("tune") or self.stage("discarded"))[0]

    @property
    def config(self) -> Config:
        return self.example.folder.config

    def parts_unlike(self, other: "StoredArm") -> list[str]:
        """Its norm, attention and optimiser where they are not the other's, as in `arch.norm=dyt`."""
        pairs = {key: [attrgetter(key)(arm.config) for arm in (self, other)] for key in PART_KEYS.values()}
        return [f"{key}={ours}" for key, (ours, theirs) in pairs.items() if ours != theirs]

    @property
    def treatment(self) -> Treatment:
        stored = self.example.result.get("ffn_treatment", {})
        return Treatment(**stored | {"notes": [Note(**note) for note in stored.get("notes", [])]})

    @property
    def params(self) -> dict[str, int]:
        return self.example.result.params

    @property
    def flops_per_token(self) -> int:
        return self.example.result.flops["total"]

    @property
    def tokens(self) -> int:
        return self.config.tokens_per_run

    @cached_property
    def row(self) -> ResultRow:
        """Its row of results.csv."""
        confirming = self.stage("confirm")
        return result_row(
            self.name,
            self.losses,
            self.values(self.metric),
            self.difference,
            cell=self.cell,
            failed=len(self.failed),
            metric=self.metric.name,
            lr=(confirming[0].lr or None) if confirming else None,  # a command without {lr} has 0
            tuned=self.example.tuned if confirming else "",
            tuning_runs=len(self.stage("tune")),
            lr_at_edge=self.lr_at_edge,
            **self._columns_of_our_trainer() if "params" in self.example.result else {},
        )

    def _columns_of_our_trainer(self) -> dict[str, object]:
        tuning = self.lr_search
        initial = next((trial.metrics[0]["loss"] for trial in tuning if trial.ended), None)
        return {
            "lr_sensitivity": lr_sensitivity([trial.result.val_loss for trial in tuning], initial) if initial else None,
            "params": self.params["total"],
            "params_non_embedding": self.params["non_embedding"],
            "params_active": self.params["active"],
            **{key: self.example.result[key] for key in ("ffn_hidden", "ffn_share", "ffn_share_non_embedding")},
            "flops_per_token": self.flops_per_token,
            "tokens": self.tokens,
            "tokens_per_second": self.speed,
            "gain": self.config.ffn.gain,
            "val_loss_mean": mean_and_sd(self.val_losses)[0],
        }


def result_row(name: str, losses: Losses, values: Losses, gap: Difference, **more: object) -> ResultRow:
    """`values` are those of the metric. A column that is not worked out here or given is the gap's, or else empty."""
    diverged = sum(loss is None for loss in losses.values())
    row: ResultRow = {"variant": name, "n": len(losses) - diverged, "diverged": diverged, "failed": 0, "cell": ""}
    row |= {"metric": "loss", "tuned": "", "tuning_runs": 0, "lr_at_edge": False}
    row["loss_mean"], row["loss_sd"] = mean_and_sd(losses)
    row["metric_mean"], row["metric_sd"] = mean_and_sd(values)
    row |= {"paired_mean": gap.mean, "paired_sd": gap.sd, "first_diff": gap.first and gap.first.diff} | more
    return {column: row[column] if column in row else getattr(gap, column, None) for column in COLUMNS}


def rank_by_gap(row: ResultRow, higher_is_better: bool) -> tuple[bool, float]:
    """A key that sorts the best first, and an arm without a gap last."""
    is_unknown = row["diff"] is None and row["verdict"] != "baseline"
    return is_unknown, (-1 if higher_is_better else 1) * (row["diff"] or 0)


def mean_and_sd(values: Losses) -> tuple[float | None, float | None]:
    finite = [value for value in values.values() if value is not None]
    if not finite:
        return None, None
    return fmean(finite), stdev(finite) if len(finite) > 1 else None
