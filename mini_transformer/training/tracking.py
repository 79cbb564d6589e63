"""The Weights & Biases mirror of a run. Whatever goes wrong with it, training goes on."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from mini_transformer.config.schema import Config, Settings, flatten
from mini_transformer.console import warn
from mini_transformer.errors import first_line
from mini_transformer.storage.files import to_json
from mini_transformer.storage.folder import RunFolder
from mini_transformer.storage.records import Event, Probe, StepRow

SECONDS, SECONDS_IF_STOPPED = 600, 10


class Tracker:
    def __init__(self, config: Config, folder: RunFolder, summary: Settings, enabled: bool) -> None:
        self.run: Any = None
        if config.wandb.mode == "disabled" or not enabled:
            return
        with self._guarded():
            import wandb

            self.run = wandb.init(
                mode=config.wandb.mode,  # type: ignore[arg-type]
                project=config.wandb.project,
                group=config.wandb.group,
                name=folder.path.resolve().name,
                id=folder.about["id"],
                resume="allow" if config.wandb.mode == "online" else None,
                reinit="create_new",
                dir=folder.path,
                config=asdict(config),
                settings=wandb.Settings(console="off", quiet=True),
            )
            self.run.summary.update(flatten(summary))

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            warn(f"W&B failed ({first_line(error)}). Training goes on, and the run folder keeps the record.")
            if self.run:
                threading.Thread(target=self.run.finish, kwargs={"exit_code": 1}, daemon=True).start()
            self.run = None

    def log(self, row: StepRow, events: list[Event], probes: list[Probe]) -> None:
        if self.run:
            marks = {f"events/{event['kind']}": 1 for event in events}
            layers = {f"probes/{k}/{p['layer']}": v for p in probes for k, v in p.items() if k not in ("step", "layer")}
            with self._guarded():
                self.run.log({**row, **marks, **layers}, step=row["step"])

    def finish(self, result: Settings, events: list[Event], exit_code: int) -> None:
        """Waits only so long for the upload, and briefly after a signal: a job must live to requeue itself."""
        if self.run:
            closing = threading.Thread(target=self._close, args=(result, events, exit_code), daemon=True)
            closing.start()
            closing.join(SECONDS_IF_STOPPED if exit_code > 128 else SECONDS)
            if closing.is_alive():
                warn(
                    "W&B has not finished uploading. The run folder keeps the record, and `wandb sync` sends the rest."
                )

    def _close(self, result: Settings, events: list[Event], exit_code: int) -> None:
        with self._guarded():
            import wandb

            rows = [[event["kind"], event["step"], event["end_step"], to_json(event)] for event in events]
            self.run.summary.update(flatten(result))
            self.run.log({"event_list": wandb.Table(["kind", "step", "end_step", "figures"], data=rows)})
            self.run.finish(exit_code=exit_code)
