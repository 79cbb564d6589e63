"""The records that run and study folders hold. docs/runs.md says what their fields mean."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict

from mini_transformer.errors import Note

FASTEST = 0.05  # the quantile of its steps' times that gives a run's speed


class Inputs(NamedTuple):
    """Digests of what a run reads."""

    data: str  # the tokens
    tokenizer: str
    init_from: str | None  # the starting weights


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


def steady_speed(rows: list[StepRow]) -> float:
    """Tokens a second, from the fastest steps. A busy machine, like compiling, can only make a step slower."""
    seconds = sorted(row["step_seconds"] for row in rows)
    return rows[0]["tokens"] / seconds[int(FASTEST * len(seconds))]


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
    eval_bytes: dict[str, float]  # of the text that those were encoded from
    leaked_documents: int  # held out, with an exact copy in the training split


@dataclass
class Treatment:
    """How a run treated its FFN's tensors, as far as it recorded that."""

    muon: str = ""  # the tensors that each optimiser got
    adamw: str = ""
    own_init: list[str] = field(default_factory=list)  # variants with a reset_parameters
    notes: list[Note] = field(default_factory=list)
    only_matrices: bool = False  # a user's optimiser took Muon's place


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
        """Whether it is read from result.json, like a command's result. Other scores are measured afterwards."""
        return self.name == "loss"
