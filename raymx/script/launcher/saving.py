"""A script's checkpoint folder: what it may be resumed by, and when a snapshot is written to it."""

import hashlib
import re
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from raymx import events
from raymx.checkpoint import redaction, script_format
from raymx.checkpoint.storage import Storage
from raymx.checkpoint.writer import Writer
from raymx.errors import CheckpointError
from raymx.script.files import inputs
from raymx.settings import Checkpoints
from raymx.shipping.tasks import Call, Script
from raymx.state.snapshot import ScriptSnapshot

_SHARE_OF_TIME = 0.1  # At most, for writing.
_START_OVER = "or give another checkpoint folder to start over."


def new_run(ranks: int, *, is_one_device: bool) -> dict[str, Any]:
    """What stays the same through all of a run's resumes."""
    run = {"ranks": 1 if is_one_device else ranks, "is_one_device": is_one_device}
    return run | {"seed": secrets.randbits(31), "began_ns": time.time_ns()}


class ScriptSaver:
    """Opens a script's checkpoint folder, and writes its snapshots there."""

    def __init__(self, settings: Checkpoints, run: dict[str, Any], emit: Callable[[events.Event], None]) -> None:
        self.run = run
        self.resumes_from: ScriptSnapshot | None = None
        self.storage = Storage(settings, lambda what, seconds: emit(events.Waiting(step=0, what=what, seconds=seconds)))
        self._emit = emit
        self._writer: Writer | None = None
        self._submitted: ScriptSnapshot | None = None

    def open(self, task: Call | Script, *, may_join_ranks: bool) -> events.Resumed | None:
        """A one-device script goes on from what ranks have stored if it `may_join_ranks`, or release 0.1.0 did."""
        found = self.storage.open(script_format.read)
        archive = self.storage.archive
        assert archive
        self._writer = Writer(self.storage, partial(archive.add_with, script_format.write), self._emit)
        if not found:
            self._describe(task)
            return None
        path = archive.folder.show(found.name)
        saved = found.manifest["run"]
        snapshot = found.snapshot
        if saved.get("is_one_device"):
            self.run |= {"ranks": 1, "is_one_device": True}
        elif self.run["is_one_device"] and (may_join_ranks or "is_one_device" not in saved):
            saved |= {"ranks": 1, "is_one_device": True}
            snapshot = snapshot.for_one_device()
        _check_ranks(path, saved, self.run)
        changes = _changes(saved, snapshot, task)
        if changes and not self.storage.settings.allow_changes:
            raise CheckpointError(
                f"cannot resume from {path}: {'; '.join(changes[:5])}. Pass --allow-changes (allow_changes=True) to go "
                f"on with the saved variables, {_START_OVER}"
            )
        self.run = {"is_one_device": False} | saved
        self._describe(task)
        self.resumes_from = snapshot
        self._submitted = snapshot
        return events.Resumed(
            step=found.snapshot.step, path=path, epoch=0, finished=False, notes=tuple(changes), has_epochs=False
        )

    def _describe(self, task: Call | Script) -> None:
        self.run |= {"script": task.identity(), "arguments": _shown_words(task.words(), self.run["seed"])}

    def offer(self, latest: ScriptSnapshot | None) -> None:
        """Never waits."""
        assert self._writer
        self._writer.report()
        due_at = self._writer.reported_at + self._writer.cost_s * (1 / _SHARE_OF_TIME - 1)
        if not self._writer.is_busy and time.monotonic() >= due_at:
            self._submit(latest)

    def _submit(self, latest: ScriptSnapshot | None) -> None:
        if self._writer and latest and latest is not self._submitted:
            self._submitted = latest
            self._writer.submit(latest, self.run)

    def flush(self, latest: ScriptSnapshot | None) -> None:
        self._submit(latest)
        if self._writer:
            self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        self.storage.close()


def _check_ranks(path: str, saved: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    if given["is_one_device"] and not saved.get("is_one_device"):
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
    if "arguments" in before:  # As release 0.1.0 stored them.
        were, are = (_shown_words(each, saved["seed"]) for each in (before["arguments"], task.words_of_release_0_1()))
    else:
        were = saved["arguments"]
        are = _shown_words(task.words(), saved["seed"])
    if were != are:
        found.append(f"it was saved with the arguments [{' '.join(were)}], but this run has [{' '.join(are)}]")
    files = {name: digest for marks in snapshot.marks for name, digest in marks[-1].inputs.items()}
    return found + inputs.changes(files, task.places())


def _shown_words(words: Sequence[str], salt: int) -> list[str]:
    """Options and numbers stand as they are. Any other word may be a key, so a few bits of its hash stand for it.

    One that is known to be a key leaves no trace, and so may be another in the next run.
    """
    shown = []
    for option, value in redaction.named_arguments(words):
        if redaction.is_secret(option, value):
            shown.append(redaction.HIDDEN)
        elif re.fullmatch(r"[-+.,:\de]{0,24}|True|False|None", value):
            shown.append(value or option)
        else:
            text = redaction.without_passwords(value).encode(errors="replace")
            shown.append(f"<{hashlib.sha256(b'%d ' % salt + text).hexdigest()[:6]}>")
    return shown
