"""Writes checkpoints on a thread of its own, and tries again when storage fails."""

import contextlib
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from raymx import events
from raymx.checkpoint.storage import PATIENCE_S, Storage
from raymx.errors import CheckpointError, gist
from raymx.state.snapshot import ScriptSnapshot, Snapshot

LONGEST_RETRY_S = 30.0
_LAST_TRIES = 3
_NICENESS = 19  # Ray runs its actors at 15, and the writer must give way to them.


class Pace(NamedTuple):
    """How often checkpoints are due by the clock."""

    least_interval_s: float
    share_of_time: float = math.inf  # The most that writing them may take.


AUTO_PACE = Pace(30.0, 0.02)


class Writer:
    """A thread that writes the checkpoints of a Trainer or a script, and the rule for when the next is due.

    One checkpoint waits at most; while storage fails, a newer one takes its place.
    """

    def __init__(
        self,
        storage: Storage,
        add: Callable[[Any, Mapping[str, Any]], str],
        emit: Callable[[events.Event], None],
        pace: Pace,
    ) -> None:
        """`add(snapshot, run)` writes one, and says where. `emit` is called on the caller's thread only."""
        assert storage.journal
        self._pace = pace
        self._cost_s = 0.0  # Of the last checkpoint that has been reported.
        self._begun_at = time.monotonic()
        self._storage = storage
        self._journal = storage.journal
        self._add = add
        self._emit = emit
        self._events: queue.SimpleQueue[events.Event] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._waiting: tuple[Snapshot | ScriptSnapshot, Mapping[str, Any]] | None = None
        self._failures = 0
        self._error = ""
        self._is_urgent = False
        self._is_closed = False
        threading.Thread(target=self._run, name="raymx-checkpoints", daemon=True).start()

    @property
    def is_busy(self) -> bool:
        return self._waiting is not None

    @property
    def is_due(self) -> bool:
        interval_s = max(self._pace.least_interval_s, self._cost_s / self._pace.share_of_time)
        return not self.is_busy and self._events.empty() and time.monotonic() >= self._begun_at + interval_s

    def begin_interval(self) -> None:
        """The caller has asked for the snapshot that the next checkpoint is to hold."""
        self._begun_at = time.monotonic()

    def submit(self, snapshot: Snapshot | ScriptSnapshot, run: Mapping[str, Any]) -> None:
        with self._changed:
            self._waiting = (snapshot, run)
            self._changed.notify_all()

    def report(self) -> None:
        """Emits what has become of the checkpoints since the last call."""
        while not self._events.empty():
            event = self._events.get()
            if isinstance(event, events.CheckpointSaved):
                self._cost_s = event.seconds
            self._emit(event)

    def wait(self, step: int) -> None:
        """Until the last checkpoint is written or has failed, but not for long."""
        with self._changed:
            has_ended = self._changed.wait_for(lambda: not self.is_busy or self._failures, PATIENCE_S)
        if not has_ended:
            what = "storage to take the last checkpoint; training goes on"
            self._emit(events.Waiting(step=step, what=what, seconds=PATIENCE_S))

    def flush(self) -> None:
        """Until the last checkpoint is written. Raises after a few more failures."""
        try:
            self._storage.wait(self._is_flushed_within, "storage to take the last checkpoint")
        finally:
            self.report()

    def _is_flushed_within(self, timeout_s: float) -> bool:
        with self._changed:
            if not self._is_urgent:
                self._is_urgent = True
                self._failures = 0
                self._changed.notify_all()
            self._changed.wait_for(lambda: not self.is_busy or self._failures >= _LAST_TRIES, timeout_s)
            if self.is_busy and self._failures >= _LAST_TRIES:
                raise CheckpointError(
                    f"the last checkpoint is not written: {self._error}. The earlier ones are intact, and "
                    "after a fit, trainer.model holds the final weights: save it elsewhere."
                )
            return not self.is_busy

    def _run(self) -> None:
        with contextlib.suppress(OSError):  # Where every core trains, this spreads the work over several steps.
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _NICENESS)
        while self._write_next():
            pass

    def _write_next(self) -> bool:
        with self._changed:
            if self._failures:  # Any news cuts the pause short.
                self._changed.wait(1.0 if self._is_urgent else min(LONGEST_RETRY_S, 2.0 ** min(self._failures - 1, 10)))
            self._changed.wait_for(lambda: self._waiting or self._is_closed)
            if self._is_closed or not (item := self._waiting):
                return False
        began = time.monotonic()
        error = ""
        try:
            path = self._add(*item)
            self._events.put(events.CheckpointSaved(step=item[0].step, path=path, seconds=time.monotonic() - began))
            self._journal.upload()
        except Exception as failure:
            error = gist(failure)
            self._events.put(events.CheckpointFailed(step=item[0].step, reason=error))
        with self._changed:
            self._failures = self._failures + 1 if error else 0
            self._error = error
            if self._waiting is item and not error:
                self._waiting = None
            self._changed.notify_all()
        return True

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
