"""An arm of a stored study, with its runs."""

from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean, stdev

from mini_transformer.analysis.design import DIVERGED, FAILED, Run
from mini_transformer.analysis.tuning import lr_sensitivity
from mini_transformer.analysis.verdicts import Difference, Losses
from mini_transformer.config.schema import Config
from mini_transformer.storage.folder import RunFolder
from mini_transformer.storage.records import Result, StepRow, StudyRun, Treatment

FROM_DIFFERENCE = (
    *("diff", "low", "high", "p", "ci_low", "ci_high", "p_holm", "verdict"),
    *("detectable", "seeds_needed", "tuning_error", "holds_over_cells"),
)


def loss_for_design(result: Result | None, stage: str, split: str) -> float:
    """Tuning is on validation loss, and the verdict on the loss of `split`."""
    if result is None or result.status not in ("finished", "diverged"):
        return FAILED
    if result.status == "diverged":
        return DIVERGED
    loss = result["val_loss" if stage == "tune" else f"{split}_loss"]
    return DIVERGED if loss is None else loss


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

    def validate_log(self) -> list[StepRow]:
        """Refuses a log that was cut short."""
        return self.metrics

    @property
    def run(self) -> Run:
        return Run(self.variant, self.stage, self.lr, self.seed, self.tuned)

    def loss(self, split: str) -> float:
        return loss_for_design(self.result, self.stage, split)

    @property
    def status(self) -> str:
        return self.result.status

    @property
    def ended(self) -> bool:
        return self.status in ("finished", "diverged")


@dataclass
class Summary:
    """A row of results.csv."""

    variant: str
    n: int
    diverged: int
    lr: float | None
    loss_mean: float | None
    loss_sd: float | None
    diff: float | None
    ci_low: float | None
    ci_high: float | None
    p_holm: float | None
    verdict: str
    detectable: float | None
    seeds_needed: int | None
    lr_at_edge: bool
    lr_sensitivity: float | None
    params: int
    params_non_embedding: int
    params_active: int
    ffn_hidden: int | list[int]
    ffn_share: float
    ffn_share_non_embedding: float
    flops_per_token: int
    tokens: int
    tokens_per_second: float
    low: float | None
    high: float | None
    p: float | None
    cell: str
    failed: int
    tuned: str
    tuning_runs: int
    tuning_error: float
    holds_over_cells: bool | None


@dataclass
class Outcome:
    """An arm, with the runs that it has."""

    name: str
    label: str  # its name without its cell
    cell: str
    index: int  # of its label, which decides its colour
    cell_index: int
    trials: list[Trial]
    split: str = "test"
    difference: Difference = field(default_factory=Difference)

    def stage(self, name: str) -> list[Trial]:
        return [trial for trial in self.trials if trial.stage == name and trial.ended]

    @property
    def finished(self) -> list[Trial]:
        return [trial for trial in self.stage("confirm") if trial.status == "finished"]

    @property
    def losses(self) -> Losses:
        return {trial.seed: trial.result[f"{self.split}_loss"] for trial in self.stage("confirm")}

    @property
    def failed(self) -> list[Trial]:
        """The runs after tuning that raised an error, were killed, or have not ended yet."""
        return [trial for trial in self.trials if trial.stage != "tune" and not trial.ended]

    @property
    def lacks(self) -> str | None:
        """What a control does without. Local mixing reaches a model only through an FFN, so there `linear` is one."""
        if not self.example.result.params["ffn"]:
            return "FFN"
        if self.config.arch.local_mixing and self.config.ffn.label == "linear":
            return "nonlinearity"
        return None

    @property
    def lr_search(self) -> list[Trial]:
        """The tuning runs with the options that were chosen, by rising LR."""
        trials = [trial for trial in self.stage("tune") if trial.tuned == self.example.tuned]
        return sorted(trials, key=lambda trial: trial.lr)

    @property
    def lr_at_edge(self) -> bool:
        search = self.lr_search
        if len(search) < 2 or not self.stage("confirm"):
            return False
        return min(search, key=lambda trial: trial.loss("val")) in (search[0], search[-1])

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

    @property
    def treatment(self) -> Treatment:
        return Treatment(**self.example.result.get("ffn_treatment", {}))

    @cached_property
    def summary(self) -> Summary:
        losses = [loss for loss in self.losses.values() if loss is not None]
        confirming, tuning, example = self.stage("confirm"), self.lr_search, self.example.result
        initial = tuning[0].metrics[0]["loss"] if tuning else None
        return Summary(
            variant=self.name,
            cell=self.cell,
            n=len(losses),
            diverged=len(confirming) - len(losses),
            failed=len(self.failed),
            lr=confirming[0].lr if confirming else None,
            tuned=self.example.tuned if confirming else "",
            tuning_runs=len(self.stage("tune")),
            loss_mean=fmean(losses) if losses else None,
            loss_sd=stdev(losses) if len(losses) > 1 else None,
            **{key: getattr(self.difference, key) for key in FROM_DIFFERENCE},
            lr_at_edge=self.lr_at_edge,
            lr_sensitivity=lr_sensitivity([t.result.val_loss for t in tuning], initial) if initial else None,
            params=example.params["total"],
            params_non_embedding=example.params["non_embedding"],
            params_active=example.params["active"],
            ffn_hidden=example.ffn_hidden,
            ffn_share=example.ffn_share,
            ffn_share_non_embedding=example.ffn_share_non_embedding,
            flops_per_token=example.flops["total"],
            tokens=self.config.tokens_per_run,
            tokens_per_second=fmean(trial.result.tokens_per_second for trial in confirming or tuning),
        )
