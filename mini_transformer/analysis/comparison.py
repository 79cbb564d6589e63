"""Reads a study, or any run folders, into arms that can be compared."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from mini_transformer.analysis.stats import Difference, compare, lr_sensitivity
from mini_transformer.config.schema import Config, digest
from mini_transformer.errors import InputError, unknown
from mini_transformer.storage.files import read_json
from mini_transformer.storage.folder import RunFolder
from mini_transformer.storage.identity import decisive
from mini_transformer.storage.records import Row

SIZE_TOLERANCE = 0.01


@dataclass
class Trial:
    """A run in its place in a study. One that has not ended has the status `failed` or `interrupted`."""

    variant: str
    stage: str
    seed: int
    lr: float
    run_dir: str
    folder: RunFolder

    @cached_property
    def result(self) -> Row:
        return self.folder.result or {"status": "failed"}

    @cached_property
    def metrics(self) -> list[Row]:
        return self.folder.metrics

    @property
    def status(self) -> str:
        return self.result["status"]

    @property
    def ended(self) -> bool:
        return self.status in ("finished", "diverged")


@dataclass
class Arm:
    name: str
    index: int  # decides its colour
    trials: list[Trial] = field(default_factory=list)

    def stage(self, name: str) -> list[Trial]:
        return [trial for trial in self.trials if trial.stage == name and trial.ended]

    @property
    def finished(self) -> list[Trial]:
        return [trial for trial in self.stage("confirm") if trial.status == "finished"]

    @property
    def example(self) -> Trial:
        """For what all of the arm's runs have in common."""
        return (self.stage("confirm") or self.stage("tune"))[0]

    @property
    def config(self) -> Config:
        return self.example.folder.config


class Comparison:
    """`results` and `runs` are the rows of results.csv and runs.csv."""

    def __init__(self, name: str, trials: list[Trial], names: Sequence[str], baseline: str, seeds: int = 0) -> None:
        self.name, self.trials, self.seeds = name, trials, seeds
        if baseline not in names:
            raise unknown("baseline", baseline, names)
        arms = [Arm(name, i, [trial for trial in trials if trial.variant == name]) for i, name in enumerate(names)]
        self.arms = [arm for arm in arms if any(trial.ended for trial in arm.trials)]
        self.absent = [arm.name for arm in arms if arm not in self.arms]
        if baseline in self.absent:
            raise InputError(f"No run of the baseline, '{baseline}', has ended, so there is nothing to report yet.")
        self.baseline = next(arm for arm in self.arms if arm.name == baseline)
        self.ended = [trial for trial in trials if trial.ended]
        self._require_same_evaluation()
        self.split = "test" if "test" in self.ended[0].result["data"]["eval_tokens"] else "val"
        losses = {arm.name: {t.seed: t.result[f"{self.split}_loss"] for t in arm.stage("confirm")} for arm in self.arms}
        self.differences = compare(losses.pop(baseline), losses) | {baseline: Difference(verdict="baseline")}
        self.results = [self._result(arm) for arm in self.arms]

    @property
    def loss_name(self) -> str:
        return "test loss" if self.split == "test" else "validation loss"

    @property
    def untuned(self) -> list[Arm]:
        return [arm for arm in self.arms if not arm.stage("tune")]

    @property
    def lrs_tried(self) -> list[float]:
        """In tuning, by any arm, in rising order."""
        return sorted({trial.lr for arm in self.arms for trial in arm.stage("tune")})

    def _require_same_evaluation(self) -> None:
        for key, what in ("tokenizer", "tokenizers"), ("eval_fingerprint", "evaluation tokens"):
            kinds = list({trial.result["data"][key]: trial for trial in self.ended}.values())
            if len(kinds) > 1:
                raise InputError(
                    f"{kinds[0].folder.path} and {kinds[1].folder.path} have different {what}, so their losses cannot "
                    "be compared. Report only runs with the same data, tokenizer and train.eval_tokens."
                )

    def _result(self, arm: Arm) -> Row:
        losses = [trial.result[f"{self.split}_loss"] for trial in arm.finished]
        confirming, tuning, example = arm.stage("confirm"), arm.stage("tune"), arm.example.result
        difference = asdict(self.differences[arm.name])
        lr, tried = confirming[0].lr if confirming else None, [trial.lr for trial in tuning]
        initial = tuning[0].metrics[0]["loss"] if tuning else None
        return {
            "variant": arm.name,
            "n": len(losses),
            "diverged": len(confirming) - len(losses),
            "lr": lr,
            "loss_mean": fmean(losses) if losses else None,
            "loss_sd": stdev(losses) if len(losses) > 1 else None,
            **{key: difference[key] for key in ("diff", "ci_low", "ci_high", "p_holm", "verdict")},
            **{key: difference[key] for key in ("detectable", "seeds_needed")},
            "lr_at_edge": bool(tried) and lr in (min(tried), max(tried)),
            "lr_sensitivity": lr_sensitivity([t.result["val_loss"] for t in tuning], initial) if initial else None,
            "params": example["params"]["total"],
            "params_non_embedding": example["params"]["non_embedding"],
            "params_active": example["params"]["active"],
            **{key: example[key] for key in ("ffn_hidden", "ffn_share", "ffn_share_non_embedding")},
            "flops_per_token": example["flops"]["total"],
            "tokens": arm.config.train.steps * arm.config.tokens_per_step,
            "tokens_per_second": fmean(t.result["tokens_per_second"] for t in confirming or tuning),
        }

    @property
    def runs(self) -> list[Row]:
        return [
            {"variant": t.variant, "stage": t.stage, "seed": t.seed, "lr": t.lr, "status": t.status}
            | {"val_loss": t.result.get("val_loss"), "test_loss": t.result.get("test_loss"), "run_dir": t.run_dir}
            | {"spikes": t.result.get("events", {}).get("spike")}
            for t in self.trials
        ]

    @cached_property
    def cautions(self) -> list[str]:
        """All that a reader should know before trusting the table."""
        cautions = [f"{name} has no run that ended, and is left out." for name in self.absent]
        base = self.results[self.arms.index(self.baseline)]
        sizes = {"params_non_embedding": "non-embedding parameters", "params": "total parameters"}
        sizes["tokens"] = "training tokens"
        if self.baseline.config.ffn.match == "flops":
            sizes["flops_per_token"] = "FLOPs"
        for arm, row in zip(self.arms, self.results):
            total = row["n"] + row["diverged"]
            if row["diverged"]:
                cautions.append(f"{arm.name}: {row['diverged']} of {total} diverged. Its figures cover the rest only.")
            if (planned := max(self.seeds, sum(t.stage == "confirm" for t in arm.trials))) > total:
                cautions.append(f"{arm.name}: {planned - total} of {planned} runs failed or have not ended.")
            if row["lr_at_edge"]:
                cautions.append(f"{arm.name}: its best LR, {row['lr']:g}, is at the edge of those tried.")
            changes = [
                f"{change:+.1%} {what}"
                for key, what in sizes.items()
                if abs(change := row[key] / base[key] - 1) > SIZE_TOLERANCE * (key != "tokens")
            ]
            if changes:
                cautions.append(f"Against {base['variant']}, {arm.name} has {', '.join(changes)}.")
        conditions = {
            "precision": lambda result: result["precision"],
            "hardware": lambda result: f"{result['hardware']['name']} ({result['hardware']['device']})",
            "code": lambda result: "{mini_transformer} ({code}) with torch {torch}".format(**result["versions"]),
            "training data": lambda result: result["data"]["fingerprint"],
        }
        for what, read in conditions.items():
            if len(kinds := sorted({read(trial.result) for trial in self.ended})) > 1:
                cautions.append(f"The runs differ in {what}: {', '.join(kinds)}.")
        if untuned := [arm.name for arm in self.untuned]:
            cautions.append(
                f"The learning rate was not tuned for {', '.join(untuned)}. One LR can suit some arms better."
            )
        if self.split == "val":
            cautions.append("There is no test split, so the table gives validation loss.")
        return cautions


def load_study(folder: str | Path, baseline: str | None = None) -> Comparison:
    folder = Path(folder).expanduser()
    if not (folder / "study.json").is_file():
        raise InputError(f"{folder} is not a study folder: it has no study.json.")
    study = read_json(folder / "study.json")
    trials = [Trial(**run, folder=RunFolder(folder / run["run_dir"])) for run in study["runs"]]
    return Comparison(study["name"], trials, study["arms"], baseline or study["baseline"], study["seeds"])


def load_runs(roots: Sequence[Path], baseline: str | None = None) -> Comparison:
    """The runs in or under `roots`. Those that differ only in their seed are one arm."""
    paths: dict[Path, Path] = {}
    for root in roots:
        if not (found := sorted(root.rglob("run.json"))):
            raise InputError(f"{root} holds no study and no run folder. Check the path.")
        paths |= {path.parent.resolve(): path.parent for path in found}
    folders = [RunFolder(path) for path in paths.values()]
    settings = [decisive(folder.config) | {"data": folder.about["data"]} for folder in folders]
    sources = defaultdict(set)
    for folder in folders:
        sources[folder.config.ffn.name].add(folder.about["variant"])
    varying = [
        key for key in settings[0] if key not in ("seed", "ffn.name") and len({digest(s[key]) for s in settings}) > 1
    ]

    trials: dict[tuple[str, int], Trial] = {}
    for folder, values in zip(folders, settings):
        config = folder.config
        labels: list[Any] = [config.ffn.name, *(f"{key}={values[key]}" for key in varying)]
        name = " ".join(labels + [f"source={folder.about['variant'][:6]}"] * (len(sources[config.ffn.name]) > 1))
        if twin := trials.get((name, config.seed)):
            raise InputError(f"{twin.run_dir} and {folder.path} are the same run with the same seed. Leave one out.")
        trials[name, config.seed] = Trial(name, "confirm", config.seed, config.optim.lr, str(folder.path), folder)
    names = list(dict.fromkeys(name for name, _ in trials))
    return Comparison("Runs", list(trials.values()), names, baseline or names[0])
