"""A script's checkpoint folder: what it may be resumed by, and when a snapshot is written to it."""

import secrets
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from raymx import events
from raymx.checkpoint import migrate, script_format, writer
from raymx.checkpoint.storage import Storage
from raymx.checkpoint.writer import Pace, Writer
from raymx.errors import CheckpointError
from raymx.runtime.stages import Stage
from raymx.script.files import inputs
from raymx.script.launcher.snapshots import SnapshotCollector
from raymx.settings import Checkpoints
from raymx.shipping.tasks import Call, Script
from raymx.state.snapshot import ScriptSnapshot

_PACE = Pace(0.0, 0.1)
_START_OVER = "or give another checkpoint folder to start over."


def new_run(ranks: int, stage: Stage | None, *, is_one_device: bool) -> dict[str, Any]:
    """What stays the same through all of a run's resumes."""
    run = {"ranks": 1 if is_one_device else ranks, "is_one_device": is_one_device}
    return run | {"seed": stage.seed if stage else secrets.randbits(31), "began_ns": time.time_ns()}


class ScriptSaver:
    """Opens a script's checkpoint folder, and writes its snapshots there. A submitted run's go to its stage too."""

    def __init__(
        self, settings: Checkpoints, run: dict[str, Any], stage: Stage | None, emit: Callable[[events.Event], None]
    ) -> None:
        self.run = run
        self.resumes_from: ScriptSnapshot | None = None
        self.storage = Storage(settings, lambda what, seconds: emit(events.Waiting(step=0, what=what, seconds=seconds)))
        self._stage = stage
        self._emit = emit
        self._writer: Writer | None = None
        self._submitted: ScriptSnapshot | None = None

    def open(self, task: Call | Script, *, has_called_shard: bool) -> events.Resumed | None:
        kind = {"is_one_device": self.run["is_one_device"], "has_called_shard": has_called_shard}
        found = self.storage.open(partial(migrate.read_script, task=task, **kind))
        archive = self.storage.archive
        assert archive
        pace = writer.AUTO_PACE if self._stage and self._stage.has_automatic_folder else _PACE
        self._writer = Writer(self.storage, partial(archive.add_with, script_format.write), self._emit, pace)
        self._submitted = found.snapshot if found else None
        if self._stage:
            found = self._stage.newer_than(found)
        if not found:
            self._describe(task)
            return None
        path = self.storage.show(found)
        saved = found.manifest["run"]
        if saved["is_one_device"]:
            self.run |= {"ranks": 1, "is_one_device": True}
        _check_ranks(path, saved, self.run)
        changes = _changes(saved, found.snapshot, task)
        if changes and not self.storage.settings.allow_changes:
            raise CheckpointError(
                f"cannot resume from {path}: {'; '.join(changes[:5])}. Pass --allow-changes (allow_changes=True) to go "
                f"on with the saved variables, {_START_OVER}"
            )
        self.run = saved
        self._describe(task)
        self.resumes_from = found.snapshot
        return events.Resumed(
            step=found.snapshot.step, path=path, epoch=0, finished=False, notes=tuple(changes), has_epochs=False
        )

    def _describe(self, task: Call | Script) -> None:
        self.run |= {"script": task.identity(), "arguments": script_format.shown_words(task.words(), self.run["seed"])}

    def offer(self, snapshots: SnapshotCollector) -> None:
        """Never waits."""
        assert self._writer
        self._writer.report()
        if self._stage and self._stage.wants_snapshot(snapshots.step):
            snapshots.hurry()
        if self._stage and snapshots.latest:
            self._stage.offer(snapshots.latest, lambda: {"run": self.run}, snapshots.blobs)
        if self._writer.is_due:
            self._submit(snapshots.on_driver)
        if self._writer.is_due:
            snapshots.fetch_latest()

    def _submit(self, snapshot: ScriptSnapshot | None) -> None:
        if self._writer and snapshot and snapshot is not self._submitted:
            self._submitted = snapshot
            self._writer.begin_interval()
            self._writer.submit(snapshot, self.run)

    def flush(self, snapshot: ScriptSnapshot | None) -> None:
        self._submit(snapshot)
        if self._writer:
            self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        self.storage.close()


def _check_ranks(path: str, saved: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    if given["is_one_device"] and not saved["is_one_device"]:
        raise CheckpointError(
            f"cannot resume from {path}: it was saved by a run with ranks, but this one runs the script once. Ask for "
            f"{saved['ranks']} worker(s) without --data-parallel, {_START_OVER}"
        )
    if saved["ranks"] != given["ranks"]:
        raise CheckpointError(
            f"cannot resume from {path}: it was saved with {saved['ranks']} rank(s), but this run has "
            f"{given['ranks']}, and each rank has variables of its own. Ask for {saved['ranks']}, {_START_OVER}"
        )


def _changes(saved: Mapping[str, Any], snapshot: ScriptSnapshot, task: Call | Script) -> list[str]:
    def shown(script: Mapping[str, Any]) -> str:
        return f"{script['name']} (SHA-256 {script['sha256'][:12]})"

    before = saved["script"]
    now = task.identity()
    found = []
    if before["sha256"] != now["sha256"]:
        found.append(f"it was saved by {shown(before)}, but this is another script, {shown(now)}")
    for name, digest in now.get("code", {}).items() if not found else ():
        if before.get("code", {}).get(name, digest) != digest:
            found.append(f"the fingerprint of the code of {name} was {before['code'][name]} and is now {digest}")
    were = saved["arguments"]
    are = script_format.shown_words(task.words(), saved["seed"])
    if were != are:
        found.append(f"it was saved with the arguments [{' '.join(were)}], but this run has [{' '.join(are)}]")
    files = {name: digest for marks in snapshot.marks for name, digest in marks[-1].inputs.items()}
    return found + inputs.changes(files, task.places())
