"""The Weights & Biases mirror of a run. Whatever goes wrong with it, training continues."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any, Literal

from mini_transformer.config.schema import Config, Settings, flatten
from mini_transformer.console import warn
from mini_transformer.errors import first_line
from mini_transformer.storage.files import to_json
from mini_transformer.storage.folder import RunFolder
from mini_transformer.storage.records import Event, Probe, StepRow

SECONDS = 30  # the longest wait for W&B at either end of a run. Slurm's notice and NCCL's timeout are longer.
SYNC = "`wandb sync` can send the rest"


class Tracker:
    in_outage = False  # once one run has failed to connect, the later runs of this process do not wait again

    def __init__(self, config: Config, folder: RunFolder, summary: Settings, enabled: bool) -> None:
        self.run: Any = None
        if config.wandb.mode == "disabled" or not enabled:
            return
        if config.wandb.mode == "online" and not Tracker.in_outage:
            try:
                self.run = _start(config, folder, "online")
            except Exception as error:
                Tracker.in_outage = True
                warn(f"W&B did not connect ({first_line(error)}). Runs are logged offline, and {SYNC}.")
        with self._guarded():
            self.run = self.run or _start(config, folder, "offline")
            self.run.summary.update(flatten(summary))

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            warn(f"W&B has not finished uploading. The run folder keeps the record, and {SYNC}.")
        except Exception as error:
            warn(f"W&B failed ({first_line(error)}). Training continues, and the run folder keeps the record.")
            if self.run:
                with suppress(Exception):
                    self.run.finish(exit_code=1)
            self.run = None

    def log(self, row: StepRow, events: list[Event], probes: list[Probe]) -> None:
        if self.run:
            marks = {f"events/{event['kind']}": 1 for event in events}
            layers = {f"probes/{k}/{p['layer']}": v for p in probes for k, v in p.items() if k not in ("step", "layer")}
            with self._guarded():
                self.run.log({**row, **marks, **layers}, step=row["step"])

    def finish(self, result: Settings, events: list[Event], exit_code: int) -> None:
        """The events go in the summary. A table would be an artifact, whose upload can fail or hang by itself."""
        if self.run:
            with self._guarded():
                self.run.summary.update(flatten(result) | {"event_list": json.loads(to_json(events))})
                self.run.finish(exit_code=exit_code)


def _start(config: Config, folder: RunFolder, mode: Literal["online", "offline"]) -> Any:
    import wandb

    limits: Any = {"init_timeout": SECONDS, "finish_timeout": SECONDS, "finish_timeout_raises": True}
    return wandb.init(
        mode=mode,
        project=config.wandb.project,
        group=config.wandb.group,
        name=folder.path.resolve().name,
        id=folder.about["id"] + ("" if mode == config.wandb.mode else "-offline"),  # a failed start keeps its id
        resume="allow",  # offline, it tells `wandb sync` to append
        reinit="create_new",
        dir=folder.path,
        config=asdict(config),
        settings=wandb.Settings(console="off", quiet=True, **limits),
    )
