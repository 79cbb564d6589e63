"""The arms of a study, each against the baseline of its cell."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev
from typing import TYPE_CHECKING

from mini_transformer.analysis.verdicts import Difference, Losses, judge, lr_sensitivity
from mini_transformer.config.schema import Config
from mini_transformer.errors import InputError, unknown
from mini_transformer.storage.folder import RunFolder
from mini_transformer.storage.records import Placed, Result, StepRow, StudyRecord, Treatment

if TYPE_CHECKING:
    from mini_transformer.analysis.ladder import Ladder


@dataclass
class Trial(Placed):
    """One that has not ended has the status `failed` or `interrupted`."""

    folder: RunFolder

    @cached_property
    def result(self) -> Result:
        return self.folder.result or Result(status="failed", val_loss=None, test_loss=None, events={})

    @cached_property
    def metrics(self) -> list[StepRow]:
        return self.folder.require_metrics(self.result.steps, "redo the run")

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
        confirming, tuning, example = self.stage("confirm"), self.stage("tune"), self.example.result
        lr, tried = confirming[0].lr if confirming else None, [trial.lr for trial in tuning]
        initial = tuning[0].metrics[0]["loss"] if tuning else None
        compared = "diff", "low", "high", "p", "ci_low", "ci_high", "p_holm", "verdict", "detectable", "seeds_needed"
        return Summary(
            variant=self.name,
            cell=self.cell,
            n=len(losses),
            diverged=len(confirming) - len(losses),
            lr=lr,
            loss_mean=fmean(losses) if losses else None,
            loss_sd=stdev(losses) if len(losses) > 1 else None,
            **{key: getattr(self.difference, key) for key in compared},
            lr_at_edge=bool(tried) and lr in (min(tried), max(tried)),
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


class Comparison:
    """`results` and `runs` are the rows of results.csv and runs.csv."""

    def __init__(self, record: StudyRecord, root: Path, baseline: str | None = None) -> None:
        self.record, self.name, self.folder = record, record.name, root
        self.trials = [Trial(**asdict(run), folder=RunFolder(root / run.run_dir)) for run in record.runs]
        self.ended = [trial for trial in self.trials if trial.ended]
        self.split = "test" if all("test" in trial.result.data["eval_tokens"] for trial in self.ended) else "val"
        planned = self._arms()
        labels = {name: arm.label for arm in planned for name in (arm.label, arm.name)}
        if (baseline := baseline or record.baseline) not in labels:
            raise unknown("baseline", baseline, dict.fromkeys(labels.values()))
        present = [arm for arm in planned if any(trial.ended for trial in arm.trials) and not arm.refusal]
        self.baselines = {arm.cell: arm for arm in present if arm.label == labels[baseline]}
        if not self.baselines:
            raise InputError(f"No run of the baseline, '{baseline}', has ended, so there is nothing to report yet.")
        self.baseline = next(iter(self.baselines.values()))
        self.arms = [arm for arm in present if arm.cell in self.baselines]
        self.absent = [arm for arm in planned if arm.name not in {other.name for other in self.arms}]
        for cell, base in self.baselines.items():
            arms = self.in_cell(cell)
            _require_same_evaluation([trial for arm in arms for trial in arm.trials if trial.ended])
            found = judge({arm.name: arm.losses for arm in arms}, base.name, record.margin, record.looks)
            for arm in arms:
                arm.difference = found.get(arm.name, Difference("baseline"))

    def _arms(self) -> list[Outcome]:
        places = {name: self.record.place(name) for name in self.record.arms}
        labels = list(dict.fromkeys(place.label for place in places.values()))
        cells = list(dict.fromkeys(place.cell for place in places.values()))
        trials = {name: [trial for trial in self.trials if trial.variant == name] for name in places}
        return [
            Outcome(name, at.label, at.cell, labels.index(at.label), cells.index(at.cell), trials[name], self.split)
            for name, at in places.items()
        ]

    def in_cell(self, cell: str) -> list[Outcome]:
        return [arm for arm in self.arms if arm.cell == cell]

    @property
    def by_label(self) -> dict[str, list[Outcome]]:
        """Each arm in all its cells."""
        return {arm.label: [other for other in self.arms if other.label == arm.label] for arm in self.arms}

    @property
    def loss_name(self) -> str:
        return "test loss" if self.split == "test" else "validation loss"

    @property
    def untuned(self) -> list[Outcome]:
        return [arm for arm in self.arms if not arm.stage("tune") and arm.name not in self.record.carried_lr]

    @property
    def lrs_tried(self) -> list[float]:
        """In tuning, by any arm, in rising order."""
        return sorted({trial.lr for arm in self.arms for trial in arm.stage("tune")})

    @property
    def unbeaten_controls(self) -> list[Outcome]:
        """Arms without an FFN that their baseline is not shown to beat."""
        controls = [arm for arm in self.arms if not arm.example.result.params["ffn"]]
        return [arm for arm in controls if arm.difference.verdict not in ("worse", "baseline")]

    @property
    def results(self) -> list[dict[str, object]]:
        return [asdict(arm.summary) for arm in self.arms]

    @property
    def runs(self) -> list[dict[str, object]]:
        return [
            {"variant": t.variant, "stage": t.stage, "seed": t.seed, "lr": t.lr, "status": t.status}
            | {"val_loss": t.result.val_loss, "test_loss": t.result.test_loss, "run_dir": t.run_dir}
            | {"spikes": t.result.events.get("spike")}
            for t in self.trials
        ]

    @cached_property
    def cautions(self) -> list[str]:
        """All that a reader should know before trusting the table."""
        from mini_transformer.analysis.cautions import cautions

        return cautions(self)

    @cached_property
    def ladder(self) -> "Ladder | None":
        from mini_transformer.analysis.ladder import Ladder

        return Ladder(self) if self.record.ladder else None


def _require_same_evaluation(trials: list[Trial]) -> None:
    first = trials[0].result.data
    for trial in trials:
        data = trial.result.data
        if (data["tokenizer"], data["eval_fingerprint"]) != (first["tokenizer"], first["eval_fingerprint"]):
            what = "tokenizers" if data["tokenizer"] != first["tokenizer"] else "evaluation tokens"
            raise InputError(
                f"{trials[0].folder.path} and {trial.folder.path} have different {what}, so their losses cannot be "
                "compared. Report only runs with the same data, tokenizer, train.eval_tokens and train.eval_by_context."
            )


def load_study(folder: str | Path, baseline: str | None = None) -> Comparison:
    folder = Path(folder).expanduser()
    if (record := StudyRecord.read(folder)) is None:
        raise InputError(f"{folder} is not a study folder: it has no study.json.")
    return Comparison(record, folder, baseline)
