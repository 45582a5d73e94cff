"""A script's checkpoint folder: what it may be resumed by, and when a snapshot is written to it."""

import secrets
import time
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from raymx import events
from raymx.checkpoint import script_format
from raymx.checkpoint.writer import Writer
from raymx.errors import CheckpointError, CheckpointWarning
from raymx.fit.storage import Storage
from raymx.settings import Checkpoints
from raymx.snapshot import ScriptSnapshot

_SHARE_OF_TIME = 0.1  # At most, for writing.


def new_run(script: Mapping[str, Any], ranks: int, *, is_one_device: bool) -> dict[str, Any]:
    """What stays the same through all of a run's resumes."""
    run = {"script": script, "ranks": 1 if is_one_device else ranks, "is_one_device": is_one_device}
    return run | {"seed": secrets.randbits(31), "began_ns": time.time_ns()}


class ScriptSaver:
    def __init__(self, settings: Checkpoints, run: dict[str, Any], emit: Callable[[events.Event], None]) -> None:
        self.run = run
        self.resumes_from: ScriptSnapshot | None = None
        self.storage = Storage(settings, lambda what, seconds: emit(events.Waiting(step=0, what=what, seconds=seconds)))
        self._emit = emit
        self._writer: Writer | None = None
        self._submitted: ScriptSnapshot | None = None
        self._due_at = 0.0

    def open(self, *, may_join_ranks: bool) -> events.Resumed | None:
        """A one-device script goes on from what ranks have stored if it `may_join_ranks`, or release 0.1.0 did."""
        found = self.storage.open(script_format.read)
        archive = self.storage.archive
        assert archive and self.storage.journal
        self._writer = Writer(partial(archive.add_with, script_format.write), self.storage.journal.upload)
        if not found:
            return None
        path = archive.folder.show(found.name)
        saved = found.manifest["run"]
        snapshot = found.snapshot
        if saved.get("is_one_device"):
            self.run |= {"ranks": 1, "is_one_device": True}
        elif self.run["is_one_device"] and (may_join_ranks or "is_one_device" not in saved):
            saved |= {"ranks": 1, "is_one_device": True}
            snapshot = snapshot.for_one_device()
        _check(path, saved, self.run)
        self.run = {"is_one_device": False} | saved
        self.resumes_from = snapshot
        self._submitted = snapshot
        return events.Resumed(step=found.snapshot.step, path=path, epoch=0, finished=False, has_epochs=False)

    def offer(self, latest: ScriptSnapshot | None) -> None:
        """Never waits."""
        assert self._writer
        self._relay()
        if not self._writer.is_busy and time.monotonic() >= self._due_at:
            self._submit(latest)

    def _submit(self, latest: ScriptSnapshot | None) -> None:
        if self._writer and latest and latest is not self._submitted:
            self._submitted = latest
            self._writer.submit(latest, self.run)

    def _relay(self) -> None:
        while self._writer and not self._writer.events.empty():
            event = self._writer.events.get()
            if isinstance(event, events.CheckpointSaved):
                self._due_at = time.monotonic() + event.seconds * (1 / _SHARE_OF_TIME - 1)
            self._emit(event)

    def flush(self, latest: ScriptSnapshot | None) -> None:
        self._submit(latest)
        try:
            if self._writer:
                self.storage.wait(self._writer.flush, "storage to take the last checkpoint")
        finally:
            self._relay()

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        self.storage.close()


def _check(path: str, saved: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    def shown(script: Mapping[str, Any]) -> str:
        return f"{script['name']} (SHA-256 {script['sha256'][:12]})"

    way_out = "or give another checkpoint folder to start over."
    if saved["script"]["sha256"] != given["script"]["sha256"]:
        raise CheckpointError(
            f"cannot resume from {path}: it was saved by {shown(saved['script'])}, but this is another script, "
            f"{shown(given['script'])}, whose loops and variables may differ. Run the first one unedited, {way_out}"
        )
    if given["is_one_device"] and not saved.get("is_one_device"):
        raise CheckpointError(
            f"cannot resume from {path}: it was saved by a run with ranks, but this one runs the script once. Ask for "
            f"{saved['ranks']} worker(s) without --data-parallel, {way_out}"
        )
    if saved["ranks"] != given["ranks"]:
        raise CheckpointError(
            f"cannot resume from {path}: it was saved with {saved['ranks']} rank(s), but this run has "
            f"{given['ranks']}, and each rank has variables of its own. Ask for {saved['ranks']}, {way_out}"
        )
    if saved["script"]["arguments"] != given["script"]["arguments"]:
        warnings.warn(
            f"{path} was saved with the arguments {saved['script']['arguments']}, but this run has "
            f"{given['script']['arguments']}. The set-up uses the new ones, but in its loops the script gets back its "
            "saved variables, the parsed arguments among them.",
            CheckpointWarning,
            stacklevel=1,
        )
