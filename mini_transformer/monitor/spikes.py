"""Spikes, outliers and finite divergence, as episodes in a stream of losses.

The level is the median of the latest calm losses, and the noise a robust sd of more of them. An episode is a stretch of
raised losses. It starts with a jump of one loss above the level, or with a climb of the level above its best, which is
too slow for a rolling z-score. It is one event, and ends when the loss is back near the level.

During training its cause is measured: the model has got worse if a batch of known loss has got harder by a quarter of
the jump, or if the batch that jumped is now easy. From losses alone the shape decides: a spike is slow, lasting, high
or very high, and anything else is an outlier.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from mini_transformer.storage.records import Event

Remeasure = Callable[[int], tuple[float, str]]  # a step -> the present loss on its batch, and an excerpt of it
LEVEL_ROWS, NOISE_ROWS, NOISE_LAG, FIRST_ROWS = 25, 256, 5, 16
TALL_SD, JUMP_SD, CLIMB_SD, RAISED_SD, CALM_SD = 50.0, 6.0, 3.0, 3.0, 1.5
JUMP_SHARE, SPIKE_SHARE, FAR_SHARE, TALL_SHARE = 0.02, 0.05, 0.25, 1.5  # of the loss, or of 1 nat if that is more
LASTING_ROWS, LASTING_STEPS, CALM_ROWS, SETTLED_ROWS = 6, 20, 5, 300
SHELF_ROWS = 2 * LEVEL_ROWS  # for which a raised level must hold still before a spike can stand on it


def share_of_loss(fraction: float, loss: float) -> float:
    return fraction * max(abs(loss), 1.0)


@dataclass
class Baseline:
    """The level and the noise of a series, from medians, which a few wild values do not move."""

    values: list[float] = field(default_factory=list)
    level: float = 0.0
    slow_level: float = math.inf
    noise: float = 0.0
    count: int = 0

    def add(self, value: float) -> None:
        values = self.values
        values.append(value)
        self.count += 1
        self.level = median(values[-LEVEL_ROWS:])
        if self.count >= FIRST_ROWS and self.count % (16 if self.count > 64 else 4) == 0:
            del values[:-NOISE_ROWS]
            self.slow_level = median(values[-4 * LEVEL_ROWS :])
            # Differences remove the trend; at a lag, they also see noise that lasts a few steps.
            changes = [later - earlier for earlier, later in zip(values, values[NOISE_LAG:])]
            centre = median(changes)
            self.noise = 1.4826 * median([abs(change - centre) for change in changes]) / 2**0.5

    def jumps(self, value: float) -> bool:
        if self.count < FIRST_ROWS:
            return self.count > 0 and value > self.level + share_of_loss(TALL_SHARE, self.level)
        # An estimate of the noise from few rows may be well short.
        sds = JUMP_SD * (1 + 8 / self.count)
        return value > self.level + max(sds * self.noise, share_of_loss(JUMP_SHARE, self.level))


@dataclass
class Episode:
    """The working state of an event while it lasts."""

    climbed: bool
    last_raised: int  # the step of the latest raised row
    low: float  # the level at which it last moved,
    low_at: int = 0  # and its row count then
    rows: list[list[Any]] = field(default_factory=list)  # the latest [step, loss]
    count: int = 0
    raised: int = 0
    raised_sum: float = 0.0
    far: int = 0
    far_from: int | None = None  # the step since which its level has been far above the best
    measured_at: int = 0  # `raised` when its cause was last measured
    measured_height: float = 0.0


def _has_a_spikes_shape(event: Event, episode: Episode) -> bool:
    """Whether the loss climbed, is tall, or stayed high. It serves where a batch cannot be measured again."""
    baseline, raised, span = event["baseline"], episode.raised, episode.last_raised - event["step"]
    lasting = raised >= LASTING_ROWS or (raised >= 3 and span >= LASTING_STEPS)
    high = episode.raised_sum > raised * share_of_loss(SPIKE_SHARE, baseline)
    tall = episode.far >= 3 or event["height"] > max(share_of_loss(TALL_SHARE, baseline), TALL_SD * event["noise"])
    return episode.climbed or tall or (lasting and high)


@dataclass
class SpikeDetector:
    events: list[Event] = field(default_factory=list)
    loss: Baseline = field(default_factory=Baseline)
    worst: Baseline = field(default_factory=Baseline)  # each batch's worst sequence, which a large batch averages away
    calm: list[list[Any]] = field(default_factory=list)  # [step, loss] of the latest rows outside any episode
    first: float | None = None
    best: float | None = None  # the lowest level since the last spike
    lowest: float | None = None  # the lowest level of all
    episode: Episode | None = None  # the working state of the last event, while it lasts

    def update(self, step: int, loss: float, worst: float | None, remeasure: Remeasure | None) -> list[Event]:
        """Returns the event that this row confirms, if any. The event keeps changing while its episode lasts."""
        if self.first is None:
            self.first = loss
        if self.episode is None:
            odd_sequence = worst is not None and self.worst.jumps(worst)
            if self.loss.jumps(loss):
                self._open([[step, loss]], self.loss.level)
            else:
                climb = self._stay_calm(step, loss, None if odd_sequence else worst)
                if not climb:
                    return self._odd_sequence(step, loss, worst, remeasure) if odd_sequence else []
                self._open(climb, self.best, climbed=True)
        else:
            self._extend(step, loss)
        return self._judge(remeasure)

    def _stay_calm(self, step: int, loss: float, worst: float | None) -> list[list[Any]]:
        """Learns from an ordinary row. Returns the rows of a climb, if the level has crept up from its best."""
        self.loss.add(loss)
        if worst is not None:
            self.worst.add(worst)
        self.calm.append([step, loss])
        if len(self.calm) > 1024:
            del self.calm[:512]
        level, noise = self.loss.level, self.loss.noise
        if self.loss.count < FIRST_ROWS:
            return []
        # The lowest of many short medians is partly luck, and a long median lags while the loss falls fast.
        low = min(max(self.loss.slow_level, level), level + noise)
        self.best = low if self.best is None else min(self.best, low)
        self.lowest = low if self.lowest is None else min(self.lowest, low)
        if level - self.best <= max(CLIMB_SD * noise, share_of_loss(SPIKE_SHARE, self.best)):
            return []
        start, line = len(self.calm) - 1, self.best + CALM_SD * noise
        while start > 0 and median(row[1] for row in self.calm[max(start - CALM_ROWS, 0) : start]) > line:
            start -= 1
        climb, self.calm = self.calm[start:], self.calm[:start]
        self.loss.values = [row[1] for row in self.calm[-NOISE_ROWS:]]
        return climb

    def _open(self, rows: list[list[Any]], baseline: Any, climbed: bool = False) -> None:
        step, loss = rows[0]
        event: Event = {"kind": "outlier", "step": step, "end_step": None, "peak_step": step, "peak": loss}
        event |= {"baseline": baseline, "height": loss - baseline, "noise": self.loss.noise}
        self.events.append(event | {"recovered": False, "cause": None})
        self.episode = Episode(climbed=climbed, last_raised=step, low=loss)
        for step, loss in rows:
            self._extend(step, loss)

    def _extend(self, step: int, loss: float) -> None:
        event, episode = self.events[-1], self.episode
        assert episode is not None
        episode.rows = rows = [*episode.rows[-SHELF_ROWS:], [step, loss]]
        episode.count += 1
        rise = loss - event["baseline"]
        if loss > event["peak"]:
            event |= {"peak_step": step, "peak": loss, "height": rise}
        if rise > max(RAISED_SD * event["noise"], share_of_loss(JUMP_SHARE, event["baseline"])):
            episode.raised += 1
            episode.raised_sum += rise
            episode.last_raised = step
        episode.far += rise > max(JUMP_SD * event["noise"], share_of_loss(FAR_SHARE, event["baseline"]))
        level = median(row[1] for row in rows[-LEVEL_ROWS:])
        if abs(level - episode.low) > max(2 * event["noise"], share_of_loss(JUMP_SHARE, level)):
            episode.low, episode.low_at = level, episode.count
        episode.far_from = (episode.far_from or step) if self.is_far(level) else None

    def is_far(self, level: float) -> bool:
        best = self.lowest if self.lowest is not None else self.first
        return best is not None and level - best > max(share_of_loss(FAR_SHARE, best), RAISED_SD * self.loss.noise)

    def _judge(self, remeasure: Remeasure | None) -> list[Event]:
        """Names the open episode a spike or an outlier, and ends it if it is over."""
        event, episode = self.events[-1], self.episode
        assert episode is not None
        was_spike = event["kind"] == "spike"
        if remeasure and self.calm:
            # Measure at the start, and again whenever the episode has doubled in height or in raised rows.
            grown = episode.raised > 2 * episode.measured_at or event["height"] > 2 * episode.measured_height
            if grown and not was_spike:
                episode.measured_at, episode.measured_height = episode.raised, event["height"]
                event |= self._cause(event, remeasure)
            spike = event["cause"] == "model"
        else:
            spike = was_spike or _has_a_spikes_shape(event, episode)
        event["kind"] = "spike" if spike else "outlier"

        later = self._end_if_over(event, episode, remeasure)
        confirmed = (spike and not was_spike) or (not spike and self.episode is not episode)
        return [event, *later] if confirmed else later

    def _end_if_over(self, event: Event, episode: Episode, remeasure: Remeasure | None) -> list[Event]:
        """Returns the events confirmed by rows that turn out to belong to the next episode."""
        baseline = event["baseline"]
        # A long episode needs a longer calm to end, so that noise on its way down does not cut it in two.
        needed = min(max(CALM_ROWS, episode.count // 4), LEVEL_ROWS)
        recent = [row for row in episode.rows[-needed:] if row[0] > event["peak_step"]]
        line = baseline + max(CALM_SD * event["noise"], share_of_loss(JUMP_SHARE / 2, baseline))
        if len(recent) == needed and median(row[1] for row in recent) <= line:
            back = next(i for i, row in enumerate(recent) if row[1] <= line)
            end = max((row[0] for row in episode.rows if row[0] < recent[back][0]), default=event["step"])
            event |= {"end_step": end, "recovered": True, "recovery_step": recent[back][0]}
            again = next((i for i in range(back, len(recent)) if self._leaps(recent[i : i + 3], baseline)), len(recent))
            self._close(recent[back:again])
            if recent[again:]:
                self._open(recent[again : again + 1], baseline)
                return [new for step, loss in recent[again + 1 :] for new in self.update(step, loss, None, remeasure)]
        elif event["kind"] == "spike" and (shelf := self._settled_level()):
            event["end_step"] = episode.rows[-4][0]
            self._close(episode.rows[:-3])
            self._open(episode.rows[-3:], shelf)
        elif event["kind"] == "spike" and self._relapses():
            event["end_step"] = episode.rows[-4][0]
            self._open(episode.rows[-3:], baseline)
        elif episode.count - episode.low_at >= SETTLED_ROWS and episode.far_from is None:
            self._close(episode.rows)  # the loss has settled a little higher, and that is its level from now on
        return []

    def _leaps(self, rows: list[list[Any]], level: float, noise: float = 0.0) -> bool:
        """Three rows on end that are far above `level`, which hard batches are not."""
        line = level + max(JUMP_SD * max(noise, self.loss.noise), share_of_loss(FAR_SHARE, level))
        return len(rows) == 3 and all(loss > line for _, loss in rows)

    def _settled_level(self) -> float | None:
        """The steady level that a spike has left, if the last three rows all jump from it."""
        episode = self.episode
        assert episode is not None
        if episode.count - episode.low_at < SHELF_ROWS or episode.far_from is not None:
            return None
        steady = [loss for _, loss in episode.rows[:-3]]
        level = median(steady)
        noise = max(self.loss.noise, 1.4826 * median(abs(loss - level) for loss in steady))
        line = level + max(JUMP_SD * noise, share_of_loss(SPIKE_SHARE, level))
        return level if all(loss > line for _, loss in episode.rows[-3:]) else None

    def _relapses(self) -> bool:
        """A new spike, while the loss is steadily on its way down from the last."""
        assert self.episode is not None
        event, rows = self.events[-1], self.episode.rows
        calm = [loss for _, loss in rows[-3 - 2 * CALM_ROWS : -3]]
        if len(calm) < 2 * CALM_ROWS or max(calm) > event["baseline"] + 0.75 * event["height"]:
            return False
        noise = median(abs(later - earlier) for earlier, later in itertools.pairwise(calm))
        return calm[-1] <= max(calm[:CALM_ROWS]) and self._leaps(rows[-3:], max(calm[CALM_ROWS:]), noise)

    def _close(self, rows: list[list[Any]]) -> None:
        self.episode = None
        if self.events[-1]["kind"] == "spike" or not self.events[-1]["recovered"]:
            self.best = None  # or what is left of the rise would count as a new climb
        self.calm += rows
        for _, loss in rows:
            self.loss.add(loss)

    def _cause(self, event: Event, remeasure: Remeasure) -> Event:
        """The cause is the data if a batch of known loss costs what it did, while the suspect one is still hard."""
        known_step, known_loss = self.calm[max(len(self.calm) - 10, 0)]
        change = remeasure(known_step)[0] - known_loss
        details: Event = {"known_step": known_step, "known_loss_change": change}
        if not change <= max(event["height"] / 4, share_of_loss(JUMP_SHARE, known_loss)):
            return details | {"cause": "model", "excerpt": None}
        loss, excerpt = remeasure(event["peak_step"])
        if loss - event["baseline"] < event["height"] / 4 and event["height"] > 2 * JUMP_SD * event["noise"]:
            return details | {"cause": "model", "excerpt": None}  # it was worse then, and has recovered since
        return details | {"cause": "data", "excerpt": excerpt}

    def _odd_sequence(self, step: int, loss: float, worst: Any, remeasure: Remeasure | None) -> list[Event]:
        """One sequence is far harder than usual, in a batch whose mean is not: only the data can do that."""
        self.worst.add(worst)
        level = self.loss.level
        event: Event = {
            "kind": "outlier",
            "step": step,
            "end_step": step,
            "peak_step": step,
            "peak": loss,
            "baseline": level,
        }
        event |= {"height": loss - level, "noise": self.loss.noise, "recovered": True, "worst_loss": worst}
        event |= {"cause": "data", "excerpt": remeasure(step)[1]} if remeasure else {"cause": None}
        self.events.append(event)
        return [event]
