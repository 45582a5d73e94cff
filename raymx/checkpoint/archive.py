"""The checkpoints of one run: finding the newest whole one, adding one, and pruning."""

import contextlib
import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from raymx.checkpoint import format
from raymx.checkpoint.folder import Folder, order_of
from raymx.checkpoint.history import PAGES, HistoryPages
from raymx.checkpoint.lock import lock
from raymx.checkpoint.redaction import without_passwords
from raymx.errors import CheckpointError, RaymxError, gist
from raymx.events import higher_is_better
from raymx.settings import Checkpoints
from raymx.state.snapshot import Snapshot

JOURNAL = "events.jsonl"
JOURNAL_PARTS = "events"
_MARKER = "raymx.json"  # Says that the folder has held a whole checkpoint.
Read = Callable[[Folder, str], tuple[dict[str, Any], Any]]
Write = Callable[[Folder, str, Any, Mapping[str, Any]], str]


class Found(NamedTuple):
    """A whole checkpoint, as it has been read."""

    name: str
    manifest: dict[str, Any]
    snapshot: Any  # A Trainer's or a script's.
    skipped: dict[str, str]  # Newer ones, and what is wrong with each.


@contextlib.contextmanager
def storage_errors(doing: str) -> Iterator[None]:
    """Storage libraries raise all kinds of things."""
    try:
        yield
    except RaymxError:
        raise
    except Exception as error:
        raise CheckpointError(f"cannot {doing}: {without_passwords(gist(error))}") from error


def newest(folder: Folder, warn: Callable[[str], None], read: Read = format.read) -> Found | None:
    """None only if the folder has never held a whole checkpoint."""
    with storage_errors(f"read {folder.shown}"):
        names = folder.checkpoints()
    return first_whole(folder, names[::-1], warn, read)


def first_whole(folder: Folder, names: Sequence[str], warn: Callable[[str], None], read: Read) -> Found | None:
    skipped: dict[str, str] = {}
    with storage_errors(f"read {folder.shown}"):
        for name in names:
            try:
                found = Found(name, *read(folder, name), skipped)
            except format.Damaged as damage:
                skipped[name] = str(damage)
            else:
                if skipped:
                    warn(f"{_list(folder, skipped)}. Using {name} instead.")
                return found
        if skipped and (_MARKER in folder.names() or any(format.MANIFEST in folder.names(name) for name in skipped)):
            raise CheckpointError(
                f"no checkpoint is whole: {_list(folder, skipped)}. Restore one, or pass "
                "Checkpoints(..., resume=False) to start over."
            )
    if skipped:
        warn(f"{_list(folder, skipped)}. It was the first, so the run starts over.")
    return None


def figure_of(run: Mapping[str, Any], figure: str | None) -> float:
    """NaN unless the checkpoint is of an epoch's end, and that epoch has this figure."""
    is_at_epoch_end = run.get("history") and not run["nbatch"]
    return run["history"][-1].get(figure, math.nan) if is_at_epoch_end else math.nan


def _list(folder: Folder, skipped: Mapping[str, str]) -> str:
    return "; ".join(f"{folder.show(name)} is damaged: {why}" for name, why in skipped.items())


class Archive:
    """The checkpoints in one folder. Holds the folder's lock until it is closed."""

    def __init__(self, settings: Checkpoints, folder: Folder | None = None) -> None:
        self.settings = settings
        self.folder = folder or Folder(settings.path, settings.storage_options)
        self.damage: list[str] = []  # What has been passed over, for the user to hear of.
        self._history = HistoryPages(self.folder)
        self._last_checksum: str | None = None  # Of the manifest that this run last wrote, or resumed from.
        self._damaged: set[str] = set()
        self._figures: dict[str, float] = {}  # For each whole checkpoint, the figure of `best`, or NaN.
        self._places: dict[str, tuple[int | None, int | None]] = {}  # Likewise, its epoch and its steps in that.
        with storage_errors(f"write checkpoints to {self.folder.shown}"):
            self._lock = lock(self.folder)
            try:
                self.folder.write([b"writable"], ".probe")
                self.folder.remove(".probe")
            except BaseException:
                self.close()
                raise

    def resume_point(self, read: Read) -> Found | None:
        if not self.settings.resume:
            self._set_aside()
        elif found := newest(self.folder, self.damage.append, read):
            self._damaged = set(found.skipped)
            self._last_checksum = found.manifest["checksum"]
            if found.manifest["format"] not in format.SCRIPT_VERSIONS:
                found.manifest["run"]["history"] = self._history.load(found.manifest["run"], self.damage.append)
            return found
        return None

    def _set_aside(self) -> None:
        """Starting over loses nothing: the earlier run's files move into a subfolder."""
        with storage_errors(f"move the earlier run in {self.folder.shown} aside"):
            names = self.folder.names()
            into = self._unused_subfolder()
            shared = [name for name in (JOURNAL, JOURNAL_PARTS, PAGES) if name in names]
            for name in [*[_MARKER] * (_MARKER in names), *self.folder.checkpoints(), *shared]:
                self.folder.move(name, into)

    def _unused_subfolder(self) -> str:
        names = self.folder.names()
        return next(name for number in itertools.count(1) if (name := f"earlier-{number}") not in names)

    def go_back_to_epoch_start(self, run: Mapping[str, Any]) -> bool:
        """Moves the checkpoints of this run's epoch into a subfolder. Returns False if its start is not to be had."""
        with storage_errors(f"go back in {self.folder.shown}"):
            names = self.folder.checkpoints()
            start = self._epoch_start(names, run)
            if start is None and run["steps"] > run["nbatch"]:
                return False
            into = self._unused_subfolder()
            if start is None:  # It is the run's first epoch.
                self.folder.remove(_MARKER)
                self._last_checksum = None
            for name in reversed(names[names.index(start) + 1 :] if start else names):
                self._figures.pop(name, None)
                self._places.pop(name, None)
                self.folder.move(name, into)
        return True

    def _epoch_start(self, names: Sequence[str], run: Mapping[str, Any]) -> str | None:
        whole = [name for name in names if name not in self._damaged and self._figure(name) is not None]
        return next((name for name in reversed(whole) if self._places[name] == (run["epoch"], 0)), None)

    def add(self, contents: format.Contents, snapshot: Snapshot, run: Mapping[str, Any]) -> str:
        """A Trainer's."""

        def write(folder: Folder, name: str, snapshot: Snapshot, run: Mapping[str, Any]) -> str:
            whole = {**run, **self._history.store(run["history"])}
            if figure := self.settings.best:
                whole["best"] = {"figure": figure, "is_higher_better": higher_is_better(figure, self.settings.mode)}
            return format.write(folder, name, contents, snapshot, whole)

        return self.add_with(write, snapshot, run)

    def add_with(self, write: Write, snapshot: Any, run: Mapping[str, Any]) -> str:
        with storage_errors(f"write a checkpoint to {self.folder.shown}"):
            if not self.is_locked():
                self._lock_again()
            name = self.folder.unused_name(snapshot.step)
            try:
                self._last_checksum = write(self.folder, name, snapshot, run)
            except Exception:
                with contextlib.suppress(Exception):
                    format.remove(self.folder, name)
                raise
        with contextlib.suppress(Exception):  # The checkpoint stands; the next one tidies up again.
            if _MARKER not in self.folder.names():
                self.folder.write([json.dumps({"format": format.VERSION}).encode()], _MARKER)
            self._prune(name, run)
        return self.folder.show(name)

    def is_locked(self) -> bool:
        return self._lock.is_held()

    def _lock_again(self) -> None:
        """Raises even if it succeeds, so that the loss is reported. The writer then tries again."""
        gone = f"{self.folder.shown} or its lock was deleted, moved or taken over during the run"
        if self._newest_checksum() not in (None, self._last_checksum):
            raise CheckpointError(f"{gone}, and another run has written there since. This one no longer does")
        lost = self._lock
        self._lock = lock(self.folder)
        lost.release()
        self._history = HistoryPages(self.folder)
        self._figures.clear()
        raise CheckpointError(f"{gone}. It is locked again, and checkpoints go on")

    def _newest_checksum(self) -> str | None:
        for name in reversed(self.folder.checkpoints()):
            with contextlib.suppress(format.Damaged):
                return format.read_manifest(self.folder, name)["checksum"]
        return None

    def _prune(self, new: str, run: Mapping[str, Any]) -> None:
        names = [name for name in self.folder.checkpoints() if order_of(name) <= order_of(new)]
        whole = [name for name in names if name not in self._damaged and self._figure(name) is not None]
        kept = set(whole[-self.settings.keep :])
        if run.get("data_pass") is not None and (start := self._epoch_start(whole, run)):
            kept.add(start)  # The iterator may not give the same order again.
        if self.settings.best and (scored := [name for name in whole if not math.isnan(self._figures[name])]):
            higher = higher_is_better(self.settings.best, self.settings.mode)
            kept.add((max if higher else min)(scored, key=self._figures.__getitem__))
        for name in names:
            if name not in kept:
                self._figures.pop(name, None)
                self._places.pop(name, None)
                with contextlib.suppress(OSError):  # One that cannot be removed must not keep the others.
                    format.remove(self.folder, name)

    def _figure(self, name: str) -> float | None:
        if name not in self._figures:
            try:
                run = format.read_manifest(self.folder, name)["run"]
            except format.Damaged:
                return None
            self._places[name] = (run.get("epoch"), run.get("nbatch"))
            self._figures[name] = figure_of(run, self.settings.best)
        return self._figures[name]

    def close(self) -> None:
        self._lock.release()
