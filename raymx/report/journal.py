"""A run's events as JSON Lines, kept across resumes. Steps are added up, a second or so to each line."""

import contextlib
import dataclasses
import json
import math
from collections import Counter
from typing import Any

from raymx import events
from raymx.checkpoint.archive import JOURNAL
from raymx.checkpoint.folder import Folder

_STEPS_S = 1.0


def read_journal(folder: Folder) -> list[dict[str, Any]]:
    """A line that a kill has torn is passed over."""
    records = []
    for line in bytes(folder.read(JOURNAL)).splitlines():
        with contextlib.suppress(ValueError):
            if isinstance(record := json.loads(line), dict) and {"event", "time", "step"} <= set(record):
                records.append(record)
    return records


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Journal:
    """On a disk it appends. An object store cannot, so there `upload` writes the whole."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._steps: dict[str, Any] | None = None
        before = bytes(folder.read(JOURNAL)) if JOURNAL in folder.names() else b""
        self._lines = [] if folder.is_local else [before]
        if before and not before.endswith(b"\n"):
            self._write(b"\n")

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.StepDone):
            self._add_step(event)
        elif not isinstance(event, events.Profiled):
            self._flush_steps()
            self._record({"event": type(event).__name__, **dataclasses.asdict(event), "text": str(event)})

    def _add_step(self, event: events.StepDone) -> None:
        steps = self._steps = self._steps or {
            "event": "Steps",
            "steps": 0,
            "rows": 0,
            "seconds": 0.0,
            "phases": Counter(),
        }
        steps.update(time=event.time, step=event.step, workers=event.workers, learning_rate=event.learning_rate)
        steps.update(
            steps=steps["steps"] + 1, rows=steps["rows"] + event.rows, seconds=steps["seconds"] + event.seconds
        )
        steps["phases"].update(event.phases)
        if steps["seconds"] >= _STEPS_S:
            self._flush_steps()

    def _flush_steps(self) -> None:
        if self._steps:
            self._record(self._steps)
        self._steps = None

    def _record(self, record: dict[str, Any]) -> None:
        self._write(json.dumps(_finite(record)).encode() + b"\n")

    def _write(self, line: bytes) -> None:
        if not self._folder.is_local:
            self._lines.append(line)
            return
        with (
            contextlib.suppress(OSError),
            open(self._folder.path(JOURNAL), "ab") as file,
        ):  # Checkpoints report a full disk.
            file.write(line)

    def upload(self) -> None:
        if not self._folder.is_local:
            with contextlib.suppress(Exception):
                self._folder.write(list(self._lines), JOURNAL)
