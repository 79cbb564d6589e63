"""The arms of a stored study, each judged against the baseline of its cell."""

import math
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path

from mini_transformer.errors import InputError, Note, unknown
from mini_transformer.report.arms import StoredArm, Trial, mean_and_sd, rank_by_gap
from mini_transformer.stats.design import Design
from mini_transformer.stats.verdicts import Difference
from mini_transformer.storage.folder import RunFolder
from mini_transformer.study.records import StudyRecord


class JudgedStudy:
    """`results` and `runs` are the rows of results.csv and runs.csv."""

    def __init__(self, record: StudyRecord, root: Path, baseline: str | None = None) -> None:
        self.record, self.name, self.folder = record, record.name, root
        self.trials = [Trial(**asdict(run), folder=RunFolder(root / run.run_dir)) for run in record.runs]
        self.ended = [trial for trial in self.trials if trial.ended]
        self.is_ours = not record.commands  # whether this package trained the runs
        has_test = not self.is_ours or all("test" in trial.result.data["eval_tokens"] for trial in self.ended)
        self.split = "test" if has_test else "val"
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
        if self.is_ours:
            for cell in self.baselines:
                _require_same_evaluation([trial for arm in self.in_cell(cell) for trial in arm.trials if trial.ended])
        # Runs that no study made are only ranked if there is one seed, or nothing to compare.
        self.is_ranking = bool(record.swept) and (record.seeds == 1 or len(self.arms) == len(self.baselines))
        self._judge()

    def _judge(self) -> None:
        record = self.record
        for arm in self.arms:
            arm.baseline = self.baselines[arm.cell].name
            if self.is_ours:
                _inspect_runs(arm, self.baselines[arm.cell])
        # Winners were repeated only against the study's own baseline.
        replicate_from = record.replicate_from if self.baseline.label == record.baseline else None
        design = Design(
            self.arms,
            record.looks,
            record.margin,
            replicate_from=replicate_from,
            all_pairs=record.all_pairs,
            counts=record.metric.is_count,
        )
        self.gaps = design.gaps({run: result for arm in self.arms for run, result in arm.results.items()})
        if record.metric.higher_is_better:
            for gap in self.gaps.values():
                gap.negate()
        for arm in self.arms:
            arm.difference = self.gaps.get((arm.name, self.baselines[arm.cell].name), Difference("baseline"))

    def _arms(self) -> list[StoredArm]:
        record = self.record
        places = {name: record.place(name) for name in record.arms}
        labels = list(dict.fromkeys(place.label for place in places.values()))
        cells = list(dict.fromkeys(place.cell for place in places.values()))
        return [
            StoredArm(
                name=name,
                baseline="",  # it may be another than the study had
                below=record.half_lr.get(name),
                lr_factor=0.5 if name in record.half_lr else 1.0,
                timing_error=record.timing_errors.get(name, 0.0),
                further_looks=record.further_looks.get(name, 0),
                label=at.label,
                cell=at.cell,
                index=labels.index(at.label),
                cell_index=cells.index(at.cell),
                trials=[trial for trial in self.trials if trial.variant == name],
                split=self.split,
                metric=record.metric,
            )
            for name, at in places.items()
        ]

    @property
    def main_cell(self) -> str | None:
        """The cell that the others are checks of, if they are."""
        return self.record.place(self.record.arms[0]).cell if self.record.checks else None

    @property
    def featured(self) -> list[StoredArm]:
        """The arms that the findings and most figures are about. Checks have a table and a figure of their own."""
        return self.in_cell(self.baseline.cell) if self.record.checks else self.arms

    def in_cell(self, cell: str) -> list[StoredArm]:
        return [arm for arm in self.arms if arm.cell == cell]

    @property
    def by_label(self) -> dict[str, list[StoredArm]]:
        """Each arm in all its cells."""
        return {arm.label: [other for other in self.arms if other.label == arm.label] for arm in self.arms}

    @property
    def best_first(self) -> list[StoredArm]:
        """The featured arms, within each cell."""

        def rank(arm: StoredArm) -> tuple[int, bool, float]:
            if self.is_ranking:  # which is a choice, so the test split stays out of it
                return arm.cell_index, bool(arm.row["diverged"]), arm.row["val_loss_mean"] or math.inf
            return arm.cell_index, *rank_by_gap(arm.row, self.record.metric.higher_is_better)

        return sorted(self.featured, key=rank)

    @property
    def loss_name(self) -> str:
        if not self.is_ours:
            return "result"
        return "test loss" if self.split == "test" and not self.is_ranking else "validation loss"

    def final_loss(self, arm: StoredArm) -> tuple[float | None, float | None]:
        """The mean and the standard deviation of the loss that `loss_name` names."""
        return mean_and_sd(arm.val_losses if self.is_ranking else arm.losses)

    @property
    def metric_name(self) -> str:
        """What the verdicts are on."""
        return self.record.metric.name if not self.record.metric.is_loss else self.loss_name

    @property
    def untuned(self) -> list[StoredArm]:
        """The arms whose LR was given."""
        carried = [*self.record.carried_lr, *self.record.half_lr]
        return [arm for arm in self.arms if len(arm.lr_search) < 2 and arm.name not in carried]

    @property
    def lrs_tried(self) -> list[float]:
        """Lists the LRs that any arm tried in tuning, in rising order."""
        return sorted({trial.lr for arm in self.arms for trial in arm.trials if trial.stage == "tune"})

    @property
    def reasons(self) -> dict[Note, list[str]]:
        """Each reason for withholding a verdict, with the arms that it applies to."""
        found = defaultdict(list)
        for arm in self.arms:
            if arm.difference.note and not self.is_ranking:
                found[arm.difference.note].append(arm.name)
        return found

    @property
    def results(self) -> list[dict[str, object]]:
        return [arm.row for arm in self.arms]

    @property
    def runs(self) -> list[dict[str, object]]:
        has_options, rows = any(trial.tuned for trial in self.trials), []
        has_gains = any(trial.gain != 1 for trial in self.trials)
        for trial in self.trials:
            row: dict[str, object] = {key: getattr(trial, key) for key in ("variant", "stage", "seed", "lr", "status")}
            row |= {"val_loss": trial.result.val_loss, "test_loss": trial.result.test_loss, "run_dir": trial.run_dir}
            row["spikes"] = trial.result.events.get("spike")
            if has_options:
                row["tuned"] = trial.tuned
            if has_gains:
                row["gain"] = trial.folder.config.ffn.gain if trial.folder.is_claimed else trial.gain
            rows.append(row)
        return rows


def _inspect_runs(arm: StoredArm, base: StoredArm) -> None:
    """Fills in what only the built-in trainer's runs can show."""
    arm.control_of = arm.control_kind if arm.metric.is_loss else None  # a control need not lose on a score
    reads = [read for trial in arm.trials if trial.ended for read in trial.folder.reads.items()]
    arm.faults = [
        Note("changed_file", f"{name} changed while the runs of {arm.name} were reading it.", "Repeat the study.")
        for name, digest in dict.fromkeys(reads)
        if digest != dict(reads)[name]
    ]
    ffn = arm.config.ffn
    if ffn.match == "none" or ffn.hidden != base.config.ffn.hidden or "none" in (ffn.layers or [ffn.name]):
        return  # its size was chosen
    if any(note.code == "ignores_width" for note in arm.treatment.notes):
        advice = "Build it from that width, or set ffn.match=none to judge it at the size that it has."
        arm.faults.append(Note("ignores_width", f"{arm.name} ignores `hidden`, so its size cannot be matched.", advice))
    arm.size = None if ffn.hidden else 1 + arm.example.result.ffn_match_error
    if arm.parts_unlike(base) and (arm.config.model, arm.config.ratios) == (base.config.model, base.config.ratios):
        added = sum(arm.params[part] - base.params[part] for part in ("norm", "attention"))
        arm.parts_size = added / base.params["non_embedding"]


def _require_same_evaluation(trials: list[Trial]) -> None:
    first = trials[0].result.data
    for trial in trials:
        data = trial.result.data
        if (data["tokenizer"], data["eval_fingerprint"]) != (first["tokenizer"], first["eval_fingerprint"]):
            what = "tokenizers" if data["tokenizer"] != first["tokenizer"] else "evaluation tokens"
            raise InputError(
                f"{trials[0].folder.path} and {trial.folder.path} have different {what}, so their losses cannot be "
                "compared. Report only runs with the same data, tokenizer and train.eval_tokens."
            )
