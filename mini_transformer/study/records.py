"""What a study's folder holds: its record, study.json, and the files of its report."""

import hashlib
import itertools
from dataclasses import asdict, dataclass, field
from pathlib import Path

from mini_transformer.config.schema import Settings
from mini_transformer.errors import InputError
from mini_transformer.formats import damaged, read_json
from mini_transformer.stats.search import DIVERGED, FAILED, RAISED, PlannedRun, Results
from mini_transformer.storage.files import write_files, write_record, writing
from mini_transformer.storage.folder import REPORT_TABLES, RunFolder
from mini_transformer.storage.records import Score

MANIFEST = ".report.json"
FIGURE_NAMES = (
    *("forest", "loss_tokens", "loss_flops", "loss_time", "loss_lr", "paired_curves", "parameter_share", "loss_share"),
    *("probes", "gap_by_cell", "ladder_loss", "ladder_multiplier", "checks"),
    *("activations", "gap_by_token", "loss_option", "loss_gain", "loss_swept"),
)
REPORT_FILES = (
    "report.html",
    *REPORT_TABLES,
    *(f"figures/{name}.{kind}" for name in FIGURE_NAMES for kind in ("png", "pdf")),
)
JUDGED = ("confirm", "replicate")  # the stages whose runs a gap is taken from


@dataclass
class StudyRun:
    """A run in its place in a study."""

    variant: str
    stage: str  # tune, confirm, replicate, halve, or discarded if a wrong search led to it
    seed: int
    lr: float
    run_dir: str  # from the study's folder
    tuned: str = ""  # its combination from study.tune
    gain: float = 1.0  # that the search gave it
    seeds_gave: float | None = None  # for a lucky tuning run, the result that stands for its own

    @property
    def run(self) -> PlannedRun:
        return PlannedRun(self.variant, self.stage, self.lr, self.seed, self.tuned, self.gain)


@dataclass
class Place:
    """Where an arm stands in `study.across`."""

    label: str  # the arm's name without its cell
    cell: str


@dataclass
class StudyRecord:
    """study.json."""

    name: str
    baseline: str  # its label
    seeds: int
    arms: list[str]
    runs: list[StudyRun]
    places: dict[str, Place] = field(default_factory=dict)
    looks: list[int] = field(default_factory=list)  # the seed counts at which verdicts are drawn; empty: `seeds`
    margin: float | None = None
    ladder: bool = False
    checks: bool = False  # whether the cells after the first are checks of it
    all_pairs: bool = False
    carried_lr: list[str] = field(default_factory=list)  # arms that take their LR from the rung below
    half_lr: dict[str, str] = field(default_factory=dict)  # each arm of that check, with the arm whose LR it halves
    precision: str | None = None  # what precision=auto means in this study
    reuse: str = "same_code"
    tuning: str = "bracket"  # the search that chose the LRs
    replicate_from: int | None = None  # the first seed on which winners are repeated
    notes: list[str] = field(default_factory=list)  # cautions that the runs alone would not show
    metric: Score = Score()  # what the verdicts are on
    scores: list[Score] = field(default_factory=list)  # all that are reported, but the loss
    timed_steps: dict[str, int] = field(default_factory=dict)  # under study.equal_time, by a digest of what was timed
    timing_errors: dict[str, float] = field(default_factory=dict)  # by arm, the standard error of the log of those
    further_looks: dict[str, int] = field(default_factory=dict)  # by arm, how often its gap had been seen before
    commands: dict[str, list[str]] = field(default_factory=dict)  # each arm's, if another trainer makes the runs
    budgets: dict[str, Settings] = field(default_factory=dict)  # what study.budget chose, by a digest of the request
    swept: dict[str, Settings] = field(default_factory=dict)  # if no study made the runs, what tells each arm apart
    as_study: list[str] = field(default_factory=list)  # then also the arguments of the study that compares them

    def place(self, arm: str) -> Place:
        return self.places.get(arm, Place(arm, ""))

    @property
    def schedule(self) -> list[int]:
        return self.looks or [self.seeds]

    @classmethod
    def read(cls, folder: Path) -> "StudyRecord | None":
        if not (path := folder / "study.json").is_file():
            return None
        stored = read_json(path)
        del stored["format"]
        try:
            stored["runs"] = [StudyRun(**run) for run in stored["runs"]]
            stored["places"] = {arm: Place(**place) for arm, place in stored.get("places", {}).items()}
            stored["metric"] = Score(**stored.get("metric", {}))
            stored["scores"] = [Score(**score) for score in stored.get("scores", [])]
            return cls(**stored)
        except (KeyError, TypeError, AttributeError):
            raise damaged(path) from None

    def write(self, folder: Path) -> None:
        write_record(folder / "study.json", asdict(self))


def measured(folder: RunFolder, score: Score, split: str) -> float | None:
    """Reads a run's score. It is None for a run that has not finished, unless divergence is what is counted."""
    result = folder.result
    if result and result.status == "diverged" and score.is_count and score.name == "diverged":
        return 1.0
    if result is None or result.status != "finished":
        return None
    return folder.scores.get(score) if not score.is_loss else result[f"{split}_loss"]


def for_design(run: PlannedRun, folder: RunFolder, split: str, metric: Score) -> Results:
    """A run's result, and for a confirming run also its result as tuning measures it."""
    results = {run: _as_loss(folder, metric.for_tuning, "val")}
    if run.stage == "confirm":
        results[run.validation] = results[run]
    if run.stage != "tune":
        results[run] = _as_loss(folder, metric, split)
    return results


def _as_loss(folder: RunFolder, metric: Score, split: str) -> float:
    status = folder.status
    if status not in ("finished", "diverged"):
        return RAISED if folder.raised else FAILED
    if status == "finished" and not metric.is_loss and metric not in folder.scores:  # its scorer raised an error
        return FAILED
    if (value := measured(folder, metric, split)) is None:
        return DIVERGED
    return -value if metric.higher_is_better else value


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def written(folder: Path) -> dict[str, list[str]]:
    """The report's files that are there, with the checksums that they may have."""
    present = [name for name in REPORT_FILES if (folder / name).is_file()]
    if (folder / MANIFEST).exists():
        return {name: sums for name, sums in read_json(folder / MANIFEST)["files"].items() if name in present}
    has_our_page = (
        "report.html" in present and b"mini-transformer report</title>" in (folder / "report.html").read_bytes()
    )
    return {name: [] for name in present} if has_our_page or (folder / "study.json").exists() else {}


def move_report_aside(folder: Path) -> Path:
    """Moves the report to a new folder under earlier/, and returns that."""
    aside = next(path for number in itertools.count(1) if not (path := folder / "earlier" / str(number)).exists())
    with writing(aside):
        aside.mkdir(parents=True)
        for name in written(folder):
            (aside / name).parent.mkdir(exist_ok=True)
            (folder / name).rename(aside / name)
    return aside


def claim_report(folder: Path, key: str) -> None:
    """`key` is how the user chose the folder."""
    own = written(folder)
    if foreign := [name for name in REPORT_FILES if name not in own and (folder / name).exists()]:
        raise InputError(
            f"{folder / foreign[0]} is not from a report, and would be replaced. Move it, or choose another {key}."
        )
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    if not (folder / MANIFEST).exists():
        write_record(folder / MANIFEST, {"files": own, "drawn_from": None})


def intact_report(folder: Path, drawn_from: str) -> dict[str, bytes] | None:
    """The report's files, if they were drawn from the same and none has been edited or removed."""
    manifest = read_json(folder / MANIFEST) if (folder / MANIFEST).exists() else {}
    if manifest.get("drawn_from") != drawn_from or (own := written(folder)) != manifest["files"]:
        return None
    files = {name: (folder / name).read_bytes() for name in own}
    return files if all(_checksum(files[name]) in own[name] for name in own) else None


def replace_report(folder: Path, files: dict[str, bytes], drawn_from: str | None) -> Path | None:
    """Writes a report. If anything of the last one would be lost, returns where that has been moved."""
    own = written(folder)

    def would_be_lost(name: str) -> bool:
        content = (folder / name).read_bytes()
        if name in files and name.endswith((".html", ".pdf", ".png")):  # these hold dates, and draw the tables' figures
            return _checksum(content) not in own[name]  # it was edited
        return content != files.get(name)

    aside = move_report_aside(folder) if any(map(would_be_lost, own)) else None
    checksums = {name: [_checksum(content)] for name, content in files.items()}
    write_record(folder / MANIFEST, {"files": checksums, "drawn_from": drawn_from})
    write_files(folder, files)
    return aside
