"""The records that run and study folders hold. docs/runs.md says what their fields mean."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from mini_transformer.errors import Note
from mini_transformer.formats import FORMAT, damaged, read_json
from mini_transformer.storage.files import to_json, write_atomic


class StepRow(TypedDict, total=False):
    """A line of metrics.jsonl. A curve from another tool has only some of these."""

    step: int
    tokens: int
    loss: float
    lr: float
    grad_norm: float
    step_seconds: float
    worst_loss: float
    val_loss: float
    penalty: float


class Event(TypedDict, total=False):
    """A line of events.jsonl."""

    kind: str
    step: int
    end_step: int | None
    called_at: int
    cause: str | None
    reason: str
    level: float
    grad_norm: float
    # Spikes and outliers
    baseline: float
    noise: float
    peak_step: int
    peak: float
    height: float
    worst_loss: float
    recovered: bool
    recovery_step: int
    known_step: int
    known_loss_change: float
    excerpt: str | None
    # Plateaus
    rate: float
    rate_at_most: float
    rate_limit: float
    # Overfitting
    best_val_loss: float
    val_rise: float
    train_fall: float


class Probe(TypedDict, total=False):
    """A line of probes.jsonl."""

    step: int
    layer: int
    dead_units: float | None
    sparsity: float | None
    gate_saturation: float | None
    max_activation: float | None
    output_ratio: float
    grad_norm: float
    update_ratio: float
    expert_load: list[float]


class DataFacts(TypedDict):
    fingerprint: str
    tokenizer: str
    documents: int
    vocab_size: int
    train_tokens: int
    eval_fingerprint: str
    eval_tokens: dict[str, int]
    leaked_documents: int  # held out, with an exact copy in the training split


@dataclass
class Treatment:
    """How a run treated its FFN's tensors, as far as it recorded that."""

    muon: str = ""  # the tensors that each optimiser got
    adamw: str = ""
    own_init: list[str] = field(default_factory=list)  # variants with a reset_parameters
    notes: list[Note] = field(default_factory=list)


class Result(dict[str, Any]):
    """result.json. Its keys can also be read as attributes."""

    status: str
    run_dir: str
    steps: int
    val_loss: float | None
    val_bpb: float | None
    test_loss: float | None
    params: dict[str, int]
    flops: dict[str, int]
    ffn_hidden: int | list[int]
    data: DataFacts
    events: dict[str, int]
    tokens_per_second: float
    precision: str
    versions: dict[str, str]

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(key)
        return self[key]


@dataclass
class StudyRun:
    """A run in its place in a study."""

    variant: str
    stage: str  # tune, confirm, replicate or halve
    seed: int
    lr: float
    run_dir: str  # from the study's folder
    tuned: str = ""  # its combination from study.tune


@dataclass
class Place:
    """Where an arm stands in `study.across`."""

    label: str  # the arm's name without its cell
    cell: str


class Values(TypedDict):
    size: int
    mean: float
    least: float
    most: float


class Bucket(TypedDict):
    name: str
    tokens: int
    loss: float


class Nonlinearity(TypedDict):
    x: list[float]
    share: list[float]  # of the real inputs, between each `x` and the next
    low: list[float]  # the function at each `x`: the 10th, 50th and 90th percentile over the units
    median: list[float]
    high: list[float]


class Details(TypedDict, total=False):
    """details.json."""

    start: dict[str, Values]  # by a tensor's name
    end: dict[str, Values]
    by_token: dict[str, list[Bucket]]  # by `frequency` and by `position`
    nonlinearity: Nonlinearity | None


@dataclass(frozen=True)
class Score:
    """A number that a study measures on each run."""

    name: str = "loss"
    higher_is_better: bool = False
    is_count: bool = field(default=False, compare=False)  # of a run's events

    @property
    def for_tuning(self) -> "Score":
        """The fewest events would be at the lowest LR, so a count is compared at each arm's best loss."""
        return Score() if self.is_count else self

    @property
    def is_loss(self) -> bool:
        """Or a command's result. Both are in result.json, and any other score is measured afterwards."""
        return self.name == "loss"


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
    changed_late: list[str] = field(default_factory=list)  # what was changed by hand after results had been seen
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
        write_atomic(folder / "study.json", to_json({"format": FORMAT, **asdict(self)}, 1))
