"""A run's events as JSON Lines, kept across resumes. Steps are added up, a second or so to each line."""

import contextlib
import dataclasses
import json
import math
import re
import threading
from collections import Counter, deque
from typing import Any

from raymx import events
from raymx.checkpoint import redaction
from raymx.checkpoint.archive import JOURNAL, JOURNAL_PARTS, Archive
from raymx.checkpoint.folder import Folder
from raymx.errors import InputError

MOST_FILE_BYTES = 1 << 30
PART_BYTES = 16 << 10
_STEPS_S = 1.0


def _part_numbers(folder: Folder) -> list[int]:
    matches = (re.fullmatch(r"(\d{6,})\.jsonl", name) for name in folder.names(JOURNAL_PARTS))
    return [0, *sorted(int(match[1]) for match in matches if match)]


def _part_name(number: int) -> str:
    return f"{JOURNAL_PARTS}/{number:06d}.jsonl" if number else JOURNAL


def read_journal(folder: Folder) -> list[dict[str, Any]]:
    """A line that a kill has torn is passed over."""
    records = []
    for name in map(_part_name, _part_numbers(folder)):
        if (size := folder.size(name)) > MOST_FILE_BYTES:
            raise InputError(
                f"{folder.show(name)} has {size} bytes, and a report reads {MOST_FILE_BYTES >> 30} GiB at most. "
                "Keep its last lines, or move it away."
            )
        for line in bytes(folder.read(name, size=size)).splitlines():
            with contextlib.suppress(ValueError, RecursionError):
                if isinstance(record := json.loads(line), dict) and {"event", "time", "step"} <= set(record):
                    records.append(record)
    return records


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Journal:
    """The file of a run's events.

    A thread of its own stores the lines, so that storage never holds up a step.

    On a disk it appends each at once. An object store cannot append, so there `upload` rewrites the last part, and a
    part that is full is followed by another.
    """

    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._folder = archive.folder
        self._steps: dict[str, Any] | None = None
        self._unwritten: deque[bytes] = deque()
        self._part_number = 0
        self._part = b""
        self._is_wanted = threading.Event()
        self._is_closing = False
        if JOURNAL in self._folder.names():
            self._go_on_from_the_end()
        self._thread = threading.Thread(target=self._run, name="raymx-journal", daemon=True)
        self._thread.start()

    def _go_on_from_the_end(self) -> None:
        folder = self._folder
        if folder.is_local:
            with contextlib.suppress(OSError):  # A journal that cannot be read is no reason not to train.
                size = folder.size(JOURNAL)
                if size and folder.read_range(JOURNAL, size - 1, size) != b"\n":
                    self._unwritten.append(b"\n")
            return
        self._part_number = _part_numbers(folder)[-1]
        if (size := folder.size(_part_name(self._part_number))) < PART_BYTES:
            self._part = bytes(folder.read(_part_name(self._part_number), size=size))
        else:
            self._part_number += 1

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.StepDone):
            self._add_step(event)
        elif not isinstance(event, events.Profiled):
            self._flush_steps()
            record = {"event": type(event).__name__, **dataclasses.asdict(event), "text": str(event)}
            texts = {name: redaction.redacted(each) for name, each in record.items() if isinstance(each, str)}
            self._record(record | texts)

    def _add_step(self, event: events.StepDone) -> None:
        steps = self._steps or {
            "event": "Steps",
            "steps": 0,
            "rows": 0,
            "seconds": 0.0,
            "phases": Counter(),
        }
        self._steps = steps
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
        self._unwritten.append(json.dumps(_finite(record)).encode() + b"\n")
        if self._folder.is_local:
            self.upload()

    def upload(self) -> None:
        """Has the lines so far stored, without waiting."""
        self._is_wanted.set()

    def _run(self) -> None:
        is_last = False
        while not is_last:
            self._is_wanted.wait()
            self._is_wanted.clear()
            is_last = self._is_closing
            with contextlib.suppress(Exception):  # The lines wait, and checkpoints report what is wrong with storage.
                if self._unwritten and self._archive.is_locked():
                    self._store()

    def _store(self) -> None:
        lines = list(self._unwritten.copy())
        if self._folder.is_local:
            self._folder.append(b"".join(lines), JOURNAL)
        else:
            part = b"".join([self._part, *lines])
            self._folder.write([part], _part_name(self._part_number))
            self._part = part if len(part) < PART_BYTES else b""
            self._part_number += not self._part
        for _ in lines:
            self._unwritten.popleft()

    def close(self) -> None:
        """Returns when the last lines are stored, or have failed to be."""
        self._is_closing = True
        self.upload()
        self._thread.join()
