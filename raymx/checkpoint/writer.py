"""Writes checkpoints on a thread of its own, and tries again when storage fails."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from raymx import events
from raymx.errors import CheckpointError, gist
from raymx.state.snapshot import ScriptSnapshot, Snapshot

LONGEST_RETRY_S = 30.0
_LAST_TRIES = 3
_NICENESS = 19  # Ray runs its actors at 15, and the writer must give way to them.


class Writer:
    """A thread that writes checkpoints.

    One checkpoint waits at most; while storage fails, a newer one takes its place.
    """

    def __init__(self, add: Callable[[Any, Mapping[str, Any]], str], after_each: Callable[[], None]) -> None:
        """`add(snapshot, run)` writes one, and says where."""
        self.events: queue.SimpleQueue[events.Event] = queue.SimpleQueue()
        self._add = add
        self._after_each = after_each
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

    def submit(self, snapshot: Snapshot | ScriptSnapshot, run: Mapping[str, Any]) -> None:
        with self._changed:
            self._waiting = (snapshot, run)
            self._changed.notify_all()

    def wait(self, timeout_s: float) -> bool:
        """Whether, within this time, the last checkpoint is written or has failed."""
        with self._changed:
            return bool(self._changed.wait_for(lambda: not self.is_busy or self._failures, timeout_s))

    def flush(self, timeout_s: float) -> bool:
        """Whether, within this time, the last checkpoint is written. Raises after a few more failures."""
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
            self.events.put(events.CheckpointSaved(step=item[0].step, path=path, seconds=time.monotonic() - began))
            self._after_each()
        except Exception as failure:
            error = gist(failure)
            self.events.put(events.CheckpointFailed(step=item[0].step, reason=error))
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
