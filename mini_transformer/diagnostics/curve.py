"""A loss curve, as arrays."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mini_transformer.storage.folder import RunFolder
from mini_transformer.storage.records import Event, StepRow


def _none() -> np.ndarray:
    return np.empty(0)


def column(rows: Sequence[Mapping[str, Any]], key: str) -> np.ndarray:
    """As floats: NaN where the row lacks the key, and the largest value where it holds a list."""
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
