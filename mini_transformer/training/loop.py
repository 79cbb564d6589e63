"""The loop around the training step: reading its metrics, evaluating, logging, saving and stopping."""

import math
import signal
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import NamedTuple

import torch

from mini_transformer.console import progress, say, say_detail
from mini_transformer.errors import Note
from mini_transformer.monitor.events import Monitor, describe
from mini_transformer.monitor.probes import Weights
from mini_transformer.monitor.tracking import Tracker
from mini_transformer.storage.folder import RunFolder
from mini_transformer.storage.records import Event, Probe, StepRow
from mini_transformer.training import checkpoint
from mini_transformer.training.graph import capture_graph, warm_up
from mini_transformer.training.optim import learning_rate
from mini_transformer.training.python_state import CannotBeSaved
from mini_transformer.training.step import StepMetrics, Trainer
from mini_transformer.training.watcher import Watcher

SMOOTHING = 50  # the most steps that the training loss is averaged over, where it is shown
PATIENCE = 1000  # steps far above the best loss, or a fifth of the run if that is more, before it is given up


class Reading(NamedTuple):
    row: StepRow
    skipped: bool
    clipped: bool


class Loop:
    def __init__(self, trainer: Trainer, watcher: Watcher, folder: RunFolder) -> None:
        self.trainer, self.watcher, self.folder = trainer, watcher, folder
        self.config, self.hardware, self.processes = trainer.config, trainer.hardware, trainer.processes
        patience = max(PATIENCE, self.config.train.steps // 5)
        self.monitor = Monitor(watcher.remeasure, patience, enabled=self.config.train.diagnostics)
        self.step = 0  # the last one whose metrics have been read
        self.saved_step = 0
        self.stopped_by = 0  # a signal's number
        self.watch_seconds = 0.0  # spent on detectors and probes
        self.recent_losses = deque[float](maxlen=min(self.config.train.steps // 10 + 1, SMOOTHING))

    def start(self) -> None:
        """Resumes from the last checkpoint, if there is one."""
        state = checkpoint.load_latest(self.folder, self.trainer.tensors(), "Add overwrite=true to start again.")
        if state:
            self.step = self.saved_step = state["step"]
            self.monitor.load_state_dict(state["monitor"])
            if state["scaler"]:
                self.trainer.scaler.load_state_dict(state["scaler"])
            say(f"Resuming from step {self.step:,}.")
        self.processes.on_main(lambda: self.folder.rewind(self.step))
        self.processes.on_main(self.log_events)
        self.recent_losses.extend(row["loss"] for row in self.folder.metrics)
        warm_up(self.trainer)
        if state:  # only now, since the passes of the warm-up may have advanced a counter
            from_cpu = state.get("device") == "cpu"
            self.trainer.python_state.load(state.get("python", ""), from_cpu)
            if own := self.trainer.optimizer.own:
                own.load(state, from_cpu)

    def run(self, tracker: Tracker, signals: list[int]) -> None:
        """Trains to the last step, unless the run diverges or a stop signal appears in `signals`."""
        train = self.config.train
        pending: list[StepMetrics] = []
        with progress("Training", train.steps, self.step) as show_progress:
            clock, first = time.perf_counter(), self.step + 1
            for step in range(first, train.steps + 1):
                if self.trainer.wants_graph and step > first:
                    began = time.perf_counter()
                    capture_graph(self.trainer)
                    clock += time.perf_counter() - began
                evaluating = self._is_due(step, train.eval_every)
                saving = self._is_due(step, train.checkpoint_every)
                ffns_before = self.watcher.snapshot() if evaluating and self.watcher.probing else None
                pending.append(self.trainer.train_step(step))
                self.stopped_by = self._stop_signal(signals)
                if not (evaluating or saving or self.stopped_by or step % self.hardware.read_every == 0):
                    continue

                self._record(self._read(pending, clock), evaluating, ffns_before, tracker)
                show_progress(step, f"step {step:,}/{train.steps:,}  loss {fmean(self.recent_losses):.3f}")
                if self.monitor.diverged:
                    return
                if saving or self.stopped_by:
                    self.processes.on_main(self._save)
                if self.stopped_by:
                    return
                pending, clock = [], time.perf_counter()

    def _is_due(self, step: int, every: int) -> bool:
        return step == self.config.train.steps or (every > 0 and step % every == 0)

    def _record(
        self, readings: list[Reading], evaluating: bool, ffns_before: list[Weights] | None, tracker: Tracker
    ) -> None:
        """Runs the detectors and any evaluation, and logs the steps up to a divergence."""
        rows, events, probes = [], [], []
        for reading in readings:
            rows.append(reading.row)
            events.append(self._observe(*reading))
            if self.monitor.diverged:
                break
        if evaluating and not self.monitor.diverged:
            rows[-1]["val_loss"] = self.watcher.loss("val")
            events[-1] += self.monitor.validate(self.step, rows[-1]["val_loss"])
            if ffns_before:
                with self._watching():
                    probes = self.watcher.probe(self.step, ffns_before)
        self._log(rows, events, probes, tracker)

    def _stop_signal(self, signals: list[int]) -> int:
        """Its number, or 0. Several processes agree on it at every step, since torchrun kills them 30 s after one."""
        if self.processes.orphaned:
            signals.append(signal.SIGTERM)
        number = signals[0] if signals else 0
        if self.processes.world == 1:
            return number
        return int(self.processes.gather(torch.tensor(number, device=self.hardware.device)).max())

    def _read(self, pending: list[StepMetrics], clock: float) -> list[Reading]:
        """Here the host waits for the device. All processes get the same readings."""
        gather = self.processes.gather
        # Each field is (processes, steps), and the losses have a third axis for the sequences.
        metrics = StepMetrics(*(gather(torch.stack(values)).cpu().double() for values in zip(*pending)))
        seconds = (time.perf_counter() - clock) / len(pending)
        readings = []
        for i, step in enumerate(range(self.step + 1, self.step + 1 + len(pending))):
            row = StepRow(
                step=step,
                tokens=step * self.config.tokens_per_step,
                loss=metrics.losses[:, i].mean().item(),
                lr=learning_rate(self.config.optim, self.config.train.steps, step),
                grad_norm=metrics.grad_norm[0, i].item(),
                step_seconds=seconds,
                worst_loss=metrics.losses[:, i].max().item(),
            )
            if penalty := metrics.penalty[:, i].mean().item():
                row["penalty"] = penalty
            readings.append(Reading(row, bool(metrics.skipped[0, i]), bool(metrics.clipped[0, i])))
        return readings

    @contextmanager
    def _watching(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.watch_seconds += time.perf_counter() - began

    def _observe(self, row: StepRow, skipped: bool, clipped: bool) -> list[Event]:
        self.step = step = row["step"]
        with self._watching():
            events = self.monitor.update(step, row["loss"], row["lr"], row["worst_loss"])
        overflow, norm = not math.isfinite(row["grad_norm"]), row["grad_norm"]
        if self.monitor.diverged:
            return events
        if overflow and self.hardware.precision != "fp16":  # in fp16 it is routine, and the scaler deals with it
            return events + self.monitor.diverge(step, "the gradient is not finite")
        if norm == 0 and row["loss"] > 0.1:  # a norm turns activations whose squares overflow into zeros, not into NaN
            return events + self.monitor.diverge(step, "the activations have overflowed, and no gradient is left")
        if skipped:
            reason = "fp16 overflow" if overflow else "gradient spike"
            events += self.monitor.note("skipped", step, reason=reason, grad_norm=norm)
        if clipped:
            events += self.monitor.note("clipped", step, grad_norm=norm)
        return events

    def _log(self, rows: list[StepRow], events: list[list[Event]], probes: list[Probe], tracker: Tracker) -> None:
        events = [list(filter(self.monitor.reports, new)) for new in events]
        if self.processes.rank == 0:
            self.folder.append("metrics.jsonl", rows)
            if probes:
                self.folder.append("probes.jsonl", probes, durable=True)
            if any(events) or "val_loss" in rows[-1]:
                self.log_events()
        for row, new in zip(rows, events):
            tracker.log(row, new, [probe for probe in probes if probe["step"] == row["step"]])
            for event in new:
                if event["kind"] not in ("outlier", "clipped"):
                    say(describe(event), "yellow")
            self.recent_losses.append(row["loss"])
            if "val_loss" in row:
                losses = f"training loss {fmean(self.recent_losses):.4f}, validation loss {row['val_loss']:.4f}"
                say_detail(f"Step {row['step']:,}: {losses}")

    def log_events(self) -> None:
        """An episode is one row that changes as it unfolds, so the file is written whole."""
        self.folder.rewrite("events.jsonl", self.monitor.events)

    def _save(self) -> None:
        tensors = self.trainer.tensors()
        if not all(tensor.isfinite().all() for name, tensor in tensors.items() if name.startswith("model.")):
            return  # the next loss will end the run; this is not a state to come back to
        if (python := self.python_state(with_optimizer=True)) is None:
            return
        self.folder.append("metrics.jsonl", [], durable=True)
        state = {"step": self.step, "scaler": self.trainer.scaler.state_dict(), "monitor": self.monitor.state_dict()}
        state |= python | {"device": self.hardware.device.type}
        with self.trainer.optimizer.evaluating():
            checkpoint.save(self.folder.path / f"checkpoint-{self.step:08d}.safetensors", self.trainer.tensors(), state)
        checkpoint.prune(self.folder, self.step, 2, self.monitor.trouble_from)
        self.saved_step = self.step

    def python_state(self, with_optimizer: bool = False) -> dict[str, str | bytes] | None:
        """Returns the Python state to save beside the tensors, or None if it cannot be saved."""
        try:
            saved: dict[str, str | bytes] = {"python": self.trainer.python_state.save()}
            if with_optimizer and (own := self.trainer.optimizer.own):
                saved |= own.save()
        except CannotBeSaved as name:
            fact = f"{name} changes in training, and cannot be saved."
            advice = (
                "A stopped run starts again, and a loaded model lacks it. Keep it in a buffer, or in plain numbers."
            )
            self.watcher.note(Note("unsaved_state", fact, advice))
            return None
        return {key: value for key, value in saved.items() if value}
