"""All the detectors together: losses in, events out. Training and `diagnose` both use them."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, cast

import numpy as np

from mini_transformer.monitor.plateaus import PlateauDetector
from mini_transformer.monitor.spikes import FIRST_ROWS, Baseline, Episode, Remeasure, SpikeDetector
from mini_transformer.storage.folder import RunFolder
from mini_transformer.storage.records import Event, StepRow

EVENT_KINDS = ("spike", "outlier", "plateau", "rise", "overfit", "diverged", "skipped", "clipped")
STUCK_ROWS, NEAR_ZERO = 10, 0.01
OVERFIT_RISE = 0.02  # nats
SHORT_LOG, STEEP_RISE = 16, 0.15  # in evaluations, and in nats over three of them
SCORE_WINDOW, SCORE_SD = 1000, 7


@dataclass
class OverfitDetector:
    """Validation loss above its best at two evaluations in a row, while the training loss has gone on falling."""

    events: list[Event] = field(default_factory=list)
    best: list[Any] | None = None  # [step, validation loss, training loss]
    strikes: int = 0
    recent: list[float] = field(default_factory=list)

    def update(self, step: int, val_loss: float, train_loss: float) -> list[Event]:
        if self.best is None or val_loss < self.best[1]:
            if self.events and self.events[-1]["end_step"] is None:
                self.events[-1]["end_step"] = step
            self.best, self.strikes = [step, val_loss, train_loss], 0
        rise, fall = val_loss - self.best[1], self.best[2] - train_loss
        self.recent = [*self.recent[-63:], val_loss]
        noise = self._noise()
        self.strikes = self.strikes + 1 if fall > OVERFIT_RISE and rise > max(OVERFIT_RISE, 5 * noise) else 0
        is_plain = self.strikes >= 2 or (fall > OVERFIT_RISE and self._climbs_early())
        if not is_plain or (self.events and self.events[-1]["end_step"] is None):
            return []
        event = Event(kind="overfit", step=self.best[0], end_step=None, called_at=step)
        self.events.append(event | {"best_val_loss": self.best[1], "val_rise": rise, "train_fall": fall})
        return self.events[-1:]

    def _climbs_early(self) -> bool:
        """A short log cannot tell its noise from the bend of its curve, so three rises running are enough."""
        if not 4 <= len(self.recent) < SHORT_LOG:
            return False
        last = self.recent[-4:]
        return bool((np.diff(last) > 0).all()) and last[-1] - last[0] > STEEP_RISE

    def _noise(self) -> float:
        """Other trainers sample their validation batches. Second differences remove the trend, and leave that noise.

        The earlier half is left out, since the curve itself bends there.
        """
        if len(self.recent) < 8:
            return 0.0
        later_half = self.recent[len(self.recent) // 2 - 1 :]
        return 0.6 * float(np.median(np.abs(np.diff(later_half, 2))))


class Monitor:
    """`remeasure` finds the cause of a jump. After `patience` steps far above its best, a run has diverged.

    The detectors always run, so that whether a run has diverged cannot depend on `enabled`, which only reports them.
    """

    def __init__(self, remeasure: Remeasure | None = None, patience: float = math.inf, enabled: bool = True) -> None:
        self.remeasure, self.patience, self.enabled = remeasure, patience, enabled
        self.spikes, self.plateaus, self.overfit = SpikeDetector(), PlateauDetector(), OverfitDetector()
        self.notes: list[Event] = []
        self.zeros: list[int] = []  # the steps since the loss dropped to exactly 0
        self.diverged = False

    @property
    def events(self) -> list[Event]:
        events = [*self.spikes.events, *self.plateaus.events, *self.overfit.events, *self.notes]
        return sorted(filter(self.reports, events), key=lambda event: event["step"])

    def reports(self, event: Event) -> bool:
        return event["kind"] in self.kinds

    @property
    def kinds(self) -> tuple[str, ...]:
        """The kinds of event that are recorded."""
        return EVENT_KINDS if self.enabled else ("diverged", "skipped", "clipped")

    @property
    def trouble_from(self) -> int | None:
        """The first step of a spike that has not recovered, or of a divergence."""
        starts = [self.notes[-1]["step"]] if self.diverged else []
        if self.spikes.episode and self.spikes.events[-1]["kind"] == "spike":
            starts.append(self.spikes.events[-1]["step"])
        return min(starts, default=None)

    def update(self, step: int, loss: float, lr: float | None = None, worst: float | None = None) -> list[Event]:
        """Takes one step's loss, and returns the events that it confirms."""
        if not math.isfinite(loss):
            return self.diverge(step, "the loss is not finite")
        learned = self.spikes.loss.count > 0 and self.spikes.loss.level < NEAR_ZERO
        if loss == 0 and not learned:
            self.zeros.append(step)
            return self.finish() if len(self.zeros) >= STUCK_ROWS else []
        self.zeros = []
        events = self.spikes.update(step, loss, worst, self.remeasure)
        episode = self.spikes.episode
        if episode is None:
            return events + self.plateaus.update(step, loss, lr)
        if self.spikes.events[-1]["kind"] == "spike":
            self.plateaus.interrupt(self.spikes.events[-1]["step"])
            if episode.far_from is not None and step - episode.far_from >= self.patience:
                return events + self.finish()
        return events

    def validate(self, step: int, val_loss: float) -> list[Event]:
        if not math.isfinite(val_loss):
            return self.diverge(step, "the validation loss is not finite")
        self.plateaus.validate(step, val_loss)
        watching = self.spikes.episode is None
        return self.overfit.update(step, val_loss, self.spikes.loss.level) if watching else []

    def note(self, kind: str, step: int, **details: Any) -> list[Event]:
        self.notes.append(Event(kind=kind, step=step, end_step=step) | cast(Event, details))
        return self.notes[-1:]

    def diverge(self, step: int, reason: str, **details: Any) -> list[Event]:
        self.diverged = True
        return self.note("diverged", step, reason=reason, **details)

    def finish(self) -> list[Event]:
        """Ends the curve. It has diverged if three quarters of its last rows are far above its best."""
        if len(self.zeros) >= 3 and not self.diverged:
            return self.diverge(self.zeros[0], "the loss is stuck at exactly 0", end_step=self.zeros[-1])
        spikes = self.spikes
        rows = (spikes.calm + (spikes.episode.rows if spikes.episode else []))[-50:]
        caused_by_data = spikes.episode and spikes.events[-1]["cause"] == "data"
        if self.diverged or caused_by_data or len(rows) < FIRST_ROWS:
            return []
        level = sorted(row[1] for row in rows)[len(rows) // 4]
        if not spikes.is_far(level):
            return []
        start = spikes.events[-1]["step"] if spikes.episode else rows[0][0]
        return self.diverge(start, "the loss stays far above its best", end_step=rows[-1][0], level=level)

    def state_dict(self) -> dict[str, Any]:
        return {"notes": self.notes, "zeros": self.zeros} | {
            name: asdict(getattr(self, name)) for name in ("spikes", "plateaus", "overfit")
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.spikes = SpikeDetector(
            **state["spikes"] | {key: Baseline(**state["spikes"][key]) for key in ("loss", "worst")}
        )
        if episode := state["spikes"]["episode"]:
            self.spikes.episode = Episode(**episode)
        self.plateaus, self.overfit = PlateauDetector(**state["plateaus"]), OverfitDetector(**state["overfit"])
        self.notes, self.zeros = state["notes"], state.get("zeros", [])


def replay(rows: Iterable[StepRow]) -> list[Event]:
    """The events of a whole curve, from rows with `step` and `loss`, and `lr` and `val_loss` if they are known."""
    monitor = Monitor()
    for row in rows:
        monitor.update(row["step"], row["loss"], row.get("lr"))
        if row.get("val_loss") is not None and not monitor.diverged:
            monitor.validate(row["step"], row["val_loss"])
        if monitor.diverged:
            break
    monitor.finish()
    return monitor.events


def spike_score(values: Sequence[float | None]) -> float | None:
    """OLMo 2's: the percentage of values at least 7 standard deviations from the mean of the 1,000 before them."""
    series = np.array([value for value in values if value is not None], float)
    if len(series) <= SCORE_WINDOW:
        return None
    windows, later = np.lib.stride_tricks.sliding_window_view(series[:-1], SCORE_WINDOW), series[SCORE_WINDOW:]
    spikes = 0
    for at in range(0, len(later), 4096):
        part = windows[at : at + 4096]
        distance = abs(later[at : at + 4096] - part.mean(1))
        spikes += int(((distance >= SCORE_SD * part.std(1)) & (distance > 1e-12)).sum())
    return 100 * spikes / len(later)


def describe(event: Event) -> str:
    kind, start, end = event["kind"], event["step"], event["end_step"]
    span = f"at step {start:,}"
    if end is None:
        span = f"from step {start:,}"
    elif end != start:
        span = f"at steps {start:,} to {end:,}"
    if kind in ("spike", "outlier"):
        detail = f"loss {event['baseline']:.3f} to {event['peak']:.3f}"
        detail += ", recovered" if event["recovered"] else ", not recovered"
    elif kind == "plateau":
        detail = (
            f"loss {event['level']:.3f}, falling by at most {max(event['rate_at_most'], 0):.3f} a doubling of steps"
        )
    elif kind == "rise":
        detail = f"from {event['level']:.3f}, the loss climbs by {-event['rate']:.3f} a doubling of steps"
    elif kind == "overfit":
        detail = f"validation loss up {event['val_rise']:.3f} while training loss fell {event['train_fall']:.3f}"
    else:
        detail = event.get("reason") or f"gradient norm {event['grad_norm']:.3g}"
    cause = f"; cause: {event['cause']}" if event.get("cause") else ""
    excerpt = f" {text[:60]!r}" if (text := event.get("excerpt")) else ""
    return f"{kind.capitalize()} {span}: {detail}{cause}{excerpt}"


def _none() -> np.ndarray:
    return np.empty(0)


def column(rows: Sequence[Mapping[str, Any]], key: str) -> np.ndarray:
    """Returns a key's values as floats: NaN where a row lacks it, and the largest value where it is a list."""
    return np.array([max(value) if isinstance(value := row.get(key), list) else value for row in rows], float)


@dataclass
class Curve:
    steps: np.ndarray
    loss: np.ndarray
    lr: np.ndarray | None = None
    val_steps: np.ndarray = field(default_factory=_none)
    val_loss: np.ndarray = field(default_factory=_none)
    events: list[Event] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # how it was read

    @classmethod
    def of_run(cls, folder: RunFolder) -> "Curve":
        rows = folder.metrics
        steps, loss, lr, val_loss = (column(rows, key) for key in ("step", "loss", "lr", "val_loss"))
        known = np.isfinite(val_loss)
        note = f"Read the events that {folder.path} recorded. Columns: step, loss, val_loss and lr. Rows left out: 0."
        return cls(steps, loss, lr, steps[known], val_loss[known], folder.events, [note])

    def rows(self) -> Iterator[StepRow]:
        """A validation loss goes with the last training step at or before its own."""
        val = dict(zip(np.searchsorted(self.steps, self.val_steps, "right") - 1, self.val_loss))
        for i, (step, loss) in enumerate(zip(self.steps, self.loss)):
            row = StepRow(step=int(step), loss=float(loss))
            if self.lr is not None:
                row["lr"] = float(self.lr[i])
            if i in val:
                row["val_loss"] = float(val[i])
            yield row
