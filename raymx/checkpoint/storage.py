"""A fit's checkpoint folder. Storage is used from other threads only, so every wait for it has events and a limit."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any

from raymx import events
from raymx.background import in_background
from raymx.checkpoint import models
from raymx.checkpoint.archive import Archive, Found, Read, first_whole, storage_errors
from raymx.checkpoint.folder import Folder
from raymx.checkpoint.journal import Journal
from raymx.checkpoint.redaction import without_passwords
from raymx.checkpoint.resume import other_order
from raymx.errors import CheckpointError
from raymx.settings import Checkpoints

PATIENCE_S = 10.0  # Before a wait is reported.


class Storage:
    """A run's checkpoints and its journal, behind waits that are reported and have a limit."""

    def __init__(self, settings: Checkpoints, report_wait: Callable[[str, float], None]) -> None:
        self.settings = settings
        self.archive: Archive | None = None
        self.journal: Journal | None = None
        self._shown = without_passwords(os.fspath(settings.path))
        self._report_wait = report_wait
        self._folder: Folder | None = None
        self._is_opened = threading.Event()
        self._has_stalled = False

    def open(self, read: Read) -> Found | None:
        """Locks the folder, and reads the checkpoint to resume from, if there is one."""
        return self._call(lambda: self._open(read), f"storage to open {self._shown}")

    def _open(self, read: Read) -> Found | None:
        try:
            self._folder = Folder(self.settings.path, self.settings.storage_options)
            self.archive = Archive(self.settings, self._folder)
            found = self.archive.resume_point(read)
            with storage_errors(f"read the events in {self._folder.shown}"):
                self.journal = Journal(self.archive)
            return found
        finally:
            self._is_opened.set()

    def show(self, found: Found) -> str:
        """Where it is. One with no name is a submitted run's snapshot."""
        assert self.archive
        return self.archive.folder.show(found.name) if found.name else "the snapshot that the cluster has kept"

    def tell_of_damage(self, emit: Callable[[events.Event], None]) -> None:
        """Call it when the journal is listening."""
        while self.archive and self.archive.damage:
            emit(events.Notice(step=0, text=self.archive.damage.pop(0), warning="CheckpointWarning"))

    def go_back_to_epoch_start(self, found: Found, read: Read) -> Found | None:
        """For a checkpoint in mid-epoch that the data cannot follow. Returns None if the run is to start over."""
        archive = self.archive
        assert archive
        what = f"storage to read {self._shown}"
        if not self._call(lambda: archive.go_back_to_epoch_start(found.manifest["run"]), what):
            raise other_order(self.show(found), "no checkpoint of that epoch's start is left")
        return self._call(lambda: archive.resume_point(read), what)

    def read_best(self, read: Read) -> Found | None:
        archive = self.archive
        figure = self.settings.best
        assert archive and figure
        is_higher_better = events.higher_is_better(figure, self.settings.mode)

        def find() -> Found | None:
            names = models.ranked_by(archive.folder, figure, is_higher_better=is_higher_better)
            return first_whole(archive.folder, names, archive.damage.append, read)

        return self._call(find, f"storage to read {self._shown}")

    def close(self, *, waits: bool = True) -> None:
        """What stalled storage has yet to do is left to the background."""
        if waits and self._is_opened.is_set() and not self._has_stalled:
            with contextlib.suppress(CheckpointError):  # Only the last events are at stake.
                self._call(self._close, "storage to take the last events")
        else:
            futures.wait([in_background(self._close, "raymx-storage")], timeout=1)

    def _close(self) -> None:
        self._is_opened.wait()
        if self.journal:
            self.journal.close()
        if self.archive:
            self.archive.close()

    def _call(self, function: Callable[[], Any], what: str) -> Any:
        future = in_background(function, "raymx-storage")
        self.wait(lambda timeout_s: bool(futures.wait([future], timeout_s).done), what)
        return future.result()

    def wait(self, is_done_within: Callable[[float], bool], what: str) -> None:
        """Raises CheckpointError once storage has made no progress for `timeout_s`."""
        began = time.monotonic()
        moved_at = began
        progress = self._progress()
        report_at_s = min(PATIENCE_S, self.settings.timeout_s / 2)
        while not is_done_within(0.1):
            now = time.monotonic()
            if progress != self._progress():
                progress = self._progress()
                moved_at = now
            if now - began >= report_at_s:
                report_at_s *= 2
                self._report_wait(what, now - began)
            if now - moved_at > self.settings.timeout_s:
                self._has_stalled = True
                raise CheckpointError(
                    f"gave up waiting for {what}: it has not answered for timeout_s={self.settings.timeout_s:g} s. "
                    "Check the disk or the endpoint, or raise Checkpoints(timeout_s=)."
                )

    def _progress(self) -> int:
        return self._folder.progress if self._folder else 0
