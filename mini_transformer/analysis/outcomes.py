"""An arm of a stored study, with its runs."""

from collections import defaultdict
from dataclasses import asdict, dataclass, field
from functools import cached_property
from operator import attrgetter
from statistics import fmean

from mini_transformer.analysis.reasons import Arm
from mini_transformer.analysis.search import DIVERGED, FAILED, PlannedRun, tuning_curves
from mini_transformer.analysis.summary import ResultRow, result_row
from mini_transformer.analysis.tuning import lr_sensitivity, open_side
from mini_transformer.analysis.verdicts import Difference, Losses
from mini_transformer.config.schema import PART_KEYS, Config, flatten
from mini_transformer.errors import Note
from mini_transformer.storage.folder import RunFolder
from mini_transformer.storage.records import Result, Score, StepRow, StudyRun, Treatment

JUDGED = ("confirm", "replicate")  # the stages whose runs a gap is taken from


def measured(folder: RunFolder, score: Score, split: str) -> float | None:
    """None for a run that has not finished, unless that is what is counted."""
    result = folder.result
    if result and result.status == "diverged" and score.is_count and score.name == "diverged":
        return 1.0
    if result is None or result.status != "finished":
        return None
    return folder.scores.get(score) if not score.is_loss else result[f"{split}_loss"]


def for_design(folder: RunFolder, stage: str, split: str, metric: Score) -> float:
    """A run's result with the sign of a loss. Tuning is on validation loss, unless the metric is a score."""
    status, metric = folder.status, metric.for_tuning if stage == "tune" else metric
    if status not in ("finished", "diverged"):
        return FAILED
    if status == "finished" and not metric.is_loss and metric not in folder.scores:  # its scorer raised an error
        return FAILED
    if (value := measured(folder, metric, "val" if stage == "tune" else split)) is None:
        return DIVERGED
    return -value if metric.higher_is_better else value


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

    @property
    def run(self) -> PlannedRun:
        return PlannedRun(self.variant, self.stage, self.lr, self.seed, self.tuned)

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

    def values(self, score: Score, stage: str = "confirm") -> Losses:
        return {trial.seed: measured(trial.folder, score, self.split) for trial in self.stage(stage)}

    def events(self, kind: str) -> list[int]:
        """The count of each confirming run that recorded such events."""
        return [trial.result.events[kind] for trial in self.stage("confirm") if kind in trial.result.events]

    def for_design(self, trial: Trial) -> float:
        return for_design(trial.folder, trial.stage, self.split, self.metric)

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
        trials = [trial for trial in trials if trial.ended or trial.folder.failure]
        return sorted(trials, key=lambda trial: trial.lr)

    @property
    def option_search(self) -> dict[str, dict[object, list[Trial]]]:
        """For each key of study.tune, the tuning runs at each of its values."""
        found: dict[str, dict[object, list[Trial]]] = defaultdict(lambda: defaultdict(list))
        for trial in self.stage("tune"):
            for key, value in flatten(asdict(trial.folder.config)).items() if trial.tuned else []:
                if f" {key.split('.')[-1]}=" in f" {trial.tuned}":
                    found[key][value if isinstance(value, int | float) else str(value)].append(trial)
        return {key: by_value for key, by_value in found.items() if len(by_value) > 1}

    @property
    def lr_at_edge(self) -> bool:
        curves = tuning_curves({trial.run: self.for_design(trial) for trial in self.lr_search})[self.name]
        return bool(self.stage("confirm") and open_side(curves.get(self.example.tuned, {})))

    @property
    def refusal(self) -> str | None:
        """One run that saw its targets casts doubt on all of the arm's."""
        return next((trial.result.reason for trial in self.trials if trial.status == "refused"), None)

    @property
    def example(self) -> Trial:
        """For what all of the arm's runs have in common."""
        return (self.stage("confirm") or self.stage("tune"))[0]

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
        tuning, timed = self.lr_search, self.stage("confirm") or self.stage("tune")
        initial = next((trial.metrics[0]["loss"] for trial in tuning if trial.ended), None)
        return {
            "lr_sensitivity": lr_sensitivity([trial.result.val_loss for trial in tuning], initial) if initial else None,
            "params": self.params["total"],
            "params_non_embedding": self.params["non_embedding"],
            "params_active": self.params["active"],
            **{key: self.example.result[key] for key in ("ffn_hidden", "ffn_share", "ffn_share_non_embedding")},
            "flops_per_token": self.flops_per_token,
            "tokens": self.tokens,
            "tokens_per_second": fmean(trial.result.tokens_per_second for trial in timed),
        }
